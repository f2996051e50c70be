"""What a service and the processes that it has started have used."""

import psutil


def _family(service):
    parent = psutil.Process(service.child.pid)
    return [parent, *parent.children(recursive=True)]


def cpu(service):
    return sum(sum(process.cpu_times()[:2]) for process in _family(service))


def peak_megabytes(service):
    """The highest resident size that any one of them has reached."""
    peaks = []
    for process in _family(service):
        with open(f"/proc/{process.pid}/status") as status:
            peaks += [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    return max(peaks) * 1024 / 1e6
