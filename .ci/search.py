"""The large plan of the exhaustive search, whose rules are in the tests. It takes minutes, and is run by hand."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from test_dumbwaiter_mcp import GATE_INPUTS, PLACES, QUESTIONS, SHAPES, search_gates, search_verdicts

EVERY_SETTING = [(name, lint, base) for name in QUESTIONS for lint in (True, False) for base in (True, False)]
COMMON_SHAPES = list(SHAPES)[:8]
COMMON_PLACES = list(PLACES)[:3]
PLAN = {
    "histories of one run": [(search_verdicts, first, 0, SHAPES, PLACES, EVERY_SETTING) for first in SHAPES],
    "histories of two runs": [(search_verdicts, first, 1, SHAPES, PLACES, EVERY_SETTING) for first in SHAPES],
    "histories of three runs": [(search_verdicts, first, 2, SHAPES, COMMON_PLACES) for first in SHAPES],
    "histories of four runs": [
        (search_verdicts, first, 3, COMMON_SHAPES, COMMON_PLACES[:2]) for first in COMMON_SHAPES
    ],
    "states of the gates": [
        (search_gates, len(GATE_INPUTS), slice(pick, pick + 1)) for pick in range(len(GATE_INPUTS["merging"]))
    ],
}


def main():
    status = 0
    with ProcessPoolExecutor() as pool:
        for what, tasks in PLAN.items():
            results = [future.result() for future in [pool.submit(*task) for task in tasks]]
            faults = [fault for _, found in results for fault in found]
            print(
                *faults[:20],
                f"{sum(count for count, _ in results):,} {what}: {len(faults)} findings",
                sep="\n",
                flush=True,
            )
            status |= bool(faults)
    return status


if __name__ == "__main__":
    sys.exit(main())
