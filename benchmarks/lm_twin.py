"""Hold the trainer's loss at each step against a twin in stock PyTorch that has the same masks.

python -m benchmarks.lm_twin small WIKITEXT_2_FOLDER
python -m benchmarks.lm_twin awd-wt2 WIKITEXT_2_FOLDER

Further flags go to the trainer. The exit status is 1 if a loss differs by more than 1%.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.trainer.twin import both_losses

# At a high rate SGD is chaotic: rounding alone soon parts two runs, whatever computes them.
CHECKS = {
    "small": (200, "--input-dropout 0 --output-dropout 0 --lr 1"),
    "awd-wt2": (30, ""),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset", choices=CHECKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int)
    arguments, further = parser.parse_known_args()
    steps, flags = CHECKS[arguments.preset]

    with tempfile.TemporaryDirectory() as out:
        flags = ["--preset", arguments.preset, *flags.split(), *further]
        ours, twin = both_losses(arguments.data, Path(out), flags, arguments.steps or steps)
    differences = (ours / twin - 1).abs()
    print("step      ours      twin  difference")
    for step in sorted({*range(0, len(ours), max(1, len(ours) // 10)), len(ours) - 1}):
        print(f"{step + 1:4}  {ours[step]:8.5f}  {twin[step]:8.5f}  {differences[step]:10.1e}")
    print(f"largest relative difference in {len(ours)} steps: {differences.max():.1e}")
    return 0 if differences.max() <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
