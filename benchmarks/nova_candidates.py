"""Counts and times real Placement's candidates for profiles of several cards.

Each profile is asked for as plain repeated groups, and then as accel gives it to Nova. The API and
the conductor are real, in this process, and the hosts are simulated.
"""

import argparse
import math
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from accel.model.profiles import expand_groups
from benchmarks.nova_replay import CONFIG, Placement
from tests.support import gpu_hosts
from tests.support.gpu_hosts import gpus, nics, pcie_host
from tests.support.rig import Rig

CARDS = 8
PROFILES = {
    "2 GPUs": [gpus(2)],
    "4 GPUs": [gpus(4)],
    "8 GPUs": [gpus(8)],
    "4 GPUs and 4 NICs": [gpus(4), nics(4)],
    "8 GPUs and 8 NICs": [gpus(8), nics(8)],
}
MAX_PLAIN = 5_000
"""Placement is not asked for more candidates than this, as that takes it a minute or more."""


def ask(placement, groups, **more):
    """Return the number of candidates for Nova's query, and the seconds that it took."""
    query = {"resources": "VCPU:1", "group_policy": "none", **more}
    for number, group in enumerate(groups):
        amounts = [f"{k.partition(':')[2]}:{v}" for k, v in group.items() if "resources:" in k]
        traits = [key.partition(":")[2] for key in group if key.startswith("trait:")]
        query[f"resourcesdevice_profile_{number}"] = ",".join(amounts)
        query[f"requireddevice_profile_{number}"] = ",".join(traits) or None
    began = time.perf_counter()
    found = placement.call("GET", "/allocation_candidates", params=query).json()
    return len(found["allocation_requests"]), time.perf_counter() - began


def read_profile(rig, name):
    return rig.api.all("device_profiles", f"name={name}")[0]["groups"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path, help="the OpenStack lab, installed; it need not be up")
    parser.add_argument("--hosts", type=int, default=4)
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        placement = Placement(stack, directory, options.lab.absolute())
        config = CONFIG.format(url=placement.url) + "supply_wait = 0\n" + gpu_hosts.CONFIG
        rig = stack.enter_context(closing(Rig(directory, config=config)))
        for host in (f"host{number}" for number in range(options.hosts)):
            root = placement.add(host, {"VCPU": 1000})
            rig.start_agent(host, pcie_host("h100", CARDS, with_nics=True))
        rig.run("publish")
        fleet = f"Marked, {options.hosts} hosts"
        print(f"{'':18} {'Plain, one host':>28}   {fleet:>18}   Marking a host")
        for label, groups in PROFILES.items():
            units = len(expand_groups(groups)) // len(groups)
            count, plain_time = math.perm(CARDS, units) ** len(groups), "not asked"
            if count <= MAX_PLAIN:
                count, seconds = ask(placement, expand_groups(groups), in_tree=root)
                plain_time = f"{seconds:.2f} s"
            name = rig.api.profile(*groups)
            read_profile(rig, name)
            began = time.perf_counter()
            rig.run("publish")
            marking = (time.perf_counter() - began) / options.hosts
            marked, seconds = ask(placement, read_profile(rig, name))
            print(
                f"{label:18} {count:16,} {plain_time:>11}   {marked:9} {seconds:6.2f} s"
                f"   {marking:12.2f} s",
                flush=True,
            )
            assert marked == options.hosts


if __name__ == "__main__":
    main()
