"""The CPU time of planning on one host: requests for close devices, and requests that fill it.

python -m benchmarks.planning [SEEDS]

The first are timed over 11 rounds. The host of eight has NVSwitches, and a PCIe switch for each GPU
and its NIC. Each VF is a deployable.

The others are for 16 of NVIDIA's cards, some partly used. Each seed gives a request that leaves no
room, and a slightly larger or harder one that may not fit. The planner's limit of steps has been
reached only with ten vGPU types, on cards that each have other traits of the operator's.
"""

import statistics
import sys
import time
from dataclasses import replace

from accel.model.profiles import Affinity
from accel.model.scheduling import planner
from accel.model.scheduling.ranking import Preference
from accel.model.topology import Partitioning
from tests.support import hard_plans
from tests.support.host_shapes import GPU, NIC, cube_mesh, dgx2, hgx, taking, with_vfs

ROUNDS = 11


def time_closeness() -> None:
    """Print the time for GPUs and NICs on hosts with PCIe switches, links and partitions."""
    shared, linked = hgx(partitioning=Partitioning.REQUIRED), replace(GPU, affinity=Affinity.NVLINK)
    half_used = taking(hgx(), "gpu0", "gpu2", "gpu3", "gpu5", "nic0", "nic6")
    cases = [
        ("8 GPUs and 8 NICs", hgx(), GPU, 1, 1),
        ("8 GPUs and 8 NICs", hgx(), GPU, 8, 8),
        ("the same, 4 GPUs and 2 NICs in use", half_used, GPU, 4, 4),
        ("the same, with 15 partitions", shared, GPU, 8, 8),
        ("the same, with 15 partitions", shared, GPU, 4, 4),
        ("8 GPUs, and 8 NICs of 127 VFs", with_vfs(hgx(), 127), GPU, 8, 8),
        ("8 GPUs in a cube mesh, and 8 NICs; `nvlink`", cube_mesh(), linked, 4, 4),
        ("16 GPUs, as in a DGX-2", dgx2(), GPU, 8, 0),
        ("16 GPUs and 16 NICs", hgx(16, per_switch=2), GPU, 8, 8),
        ("8 GPUs, and 8 NICs of 127 VFs", with_vfs(hgx(), 127), GPU, 8, 56),
        ("8 GPUs, and 8 NICs of 127 VFs", with_vfs(hgx(), 127), GPU, 8, 248),
    ]
    print("| Host | GPUs | NICs | Median | Slowest |")
    print("|---|---|---|---|---|")
    for name, states, gpu, gpus, nics in cases:
        millis = []
        for _ in range(ROUNDS):
            began = time.process_time()
            found = planner.plan_host(states, [[gpu]] * gpus + [[NIC]] * nics, Preference())
            millis.append(1000 * (time.process_time() - began))
            assert isinstance(found, list), f"{name}: it does fit"
        times = f"{statistics.median(millis):.0f} ms | {max(millis):.0f} ms"
        print(f"| {name} | {gpus} | {nics} | {times} |", flush=True)


def time_packing(seeds: int) -> None:
    """Print the time for up to 64 groups that fill 16 cards, or just overfill them."""
    print("| Mix | Groups | Placed | Refused | At the limit | Median | Slowest |")
    print("|---|---|---|---|---|---|---|")
    for mix in hard_plans.NAMES:
        seconds, sizes, outcomes = [], [], []
        for seed in range(seeds):
            states, fitting, larger = hard_plans.case(mix, seed)
            for groups in (fitting, larger):
                began = time.process_time()
                found = planner.plan_host(states, groups, Preference())
                seconds.append(time.process_time() - began)
                sizes.append(len(groups))
                outcomes.append(0 if isinstance(found, list) else 2 if found.hit_limit else 1)
                assert groups is larger or outcomes[-1] != 1, f"{mix}, seed {seed}: it does fit"
        counts = " | ".join(str(outcomes.count(each)) for each in range(3))
        times = f"{statistics.median(seconds):.2f} s | {max(seconds):.2f} s"
        print(f"| {mix} | {min(sizes)} to {max(sizes)} | {counts} | {times} |", flush=True)


def main() -> None:
    time_closeness()
    print()
    time_packing(int(sys.argv[1]) if sys.argv[1:] else 50)


if __name__ == "__main__":
    main()
