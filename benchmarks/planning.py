"""The CPU time of planning on one host: requests for close devices, and requests that fill it.

python -m benchmarks.planning [SEEDS]

The first are timed over 11 rounds. The host of eight has NVSwitches, and a PCIe switch for each GPU
and its NIC. Each VF is a deployable.

The others are for 16 of NVIDIA's cards, some partly used. Each seed gives a request that leaves no
room, and a slightly larger or harder one that may not fit. The planner's limit of steps has been
reached only with ten vGPU types, on cards that each have other traits of the operator's.

With 25 seeds, on two shared AMD EPYC cores, where no search reached its limit:

    Host                                         GPUs  NICs  Median  Slowest
    8 GPUs and 8 NICs                            1     1     6 ms    7 ms
    8 GPUs and 8 NICs                            8     8     8 ms    9 ms
    the same, 4 GPUs and 2 NICs in use           4     4     7 ms    7 ms
    the same, with 15 partitions                 8     8     12 ms   28 ms
    the same, with 15 partitions                 4     4     13 ms   15 ms
    8 GPUs, and 8 NICs of 127 VFs                8     8     43 ms   44 ms
    8 GPUs in a cube mesh, and 8 NICs; `nvlink`  4     4     13 ms   14 ms
    16 GPUs, as in a DGX-2                       8     0     9 ms    11 ms
    16 GPUs and 16 NICs                          8     8     22 ms   24 ms
    8 GPUs, and 8 NICs of 127 VFs                8     56    266 ms  288 ms
    8 GPUs, and 8 NICs of 127 VFs                8     248   949 ms  976 ms

    Mix                                                Groups    Placed  Refused  Median  Slowest
    MIG slices                                         38 to 64  45      5        0.08 s  0.16 s
    MIG slices in groups                               26 to 49  44      6        0.09 s  0.15 s
    MIG on four models                                 19 to 56  39      11       0.08 s  0.17 s
    eleven MIG profiles                                18 to 45  38      12       0.06 s  0.16 s
    one vGPU type                                      38 to 64  44      6        0.08 s  0.17 s
    one vGPU type, large groups                        25 to 51  43      7        0.09 s  0.20 s
    four vGPU types                                    36 to 62  38      12       0.09 s  0.18 s
    ten vGPU types                                     18 to 49  42      8        0.09 s  0.21 s
    vGPU, MIG and whole cards                          30 to 64  35      15       0.13 s  0.26 s
    three groups to a card                             47 to 48  42      8        0.14 s  0.18 s
    vGPU, MIG and whole cards, with operators' traits  28 to 64  37      13       0.21 s  0.78 s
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
