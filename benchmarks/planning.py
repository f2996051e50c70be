"""The CPU time of planning requests of up to 64 groups that fill 16 cards, or just overfill them.

python -m benchmarks.planning [SEEDS]
"""

import statistics
import sys
import time

from accel.model.scheduling import planner
from accel.model.scheduling.ranking import Preference
from tests.support import hard_plans


def main() -> None:
    seeds = int(sys.argv[1]) if sys.argv[1:] else 50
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


if __name__ == "__main__":
    main()
