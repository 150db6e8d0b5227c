"""Hold the trainer's loss at each step against a twin in stock PyTorch that has the same masks.

python -m benchmarks.lm_twin small WIKITEXT_2_FOLDER
python -m benchmarks.lm_twin awd-wt2 WIKITEXT_2_FOLDER

Further flags go to the trainer. The control is the twin against itself, with each initial weight moved to a
neighbouring float. At a high rate SGD magnifies such rounding until it hides any fault, so the default is 1.

The exit status is 0 if every loss is within 1e-5 of the twin's, and 1 if one is not. It is 2 if the control
has drifted as well, since the run then says nothing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.trainer.runs import command
from tests.trainer.twin import both_losses, twin_losses

LIMIT = 1e-5  # on the relative difference between two losses
CHECKS = {"small": (200, "--input-dropout 0 --output-dropout 0"), "awd-wt2": (30, "")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset", choices=CHECKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int)
    arguments, further = parser.parse_known_args()
    steps, flags = CHECKS[arguments.preset]
    steps = arguments.steps or steps
    flags = ["--preset", arguments.preset, "--lr", "1", "--no-plot", *flags.split(), *further]

    with tempfile.TemporaryDirectory() as out:
        ours, twin = both_losses(arguments.data, Path(out), flags, steps)
        nudged = twin_losses(command(arguments.data, out, *flags), steps, nudged=True)
    drift, control = (ours / twin - 1).abs(), (nudged / twin - 1).abs()
    print("step      ours      twin  difference     control")
    for step in sorted({*range(0, len(ours), max(1, len(ours) // 10)), len(ours) - 1}):
        print(
            f"{step + 1:4}  {ours[step]:8.5f}  {twin[step]:8.5f}  {drift[step]:10.1e}  {control[step]:10.1e}"
        )
    print(
        f"largest relative difference in {len(ours)} steps: {drift.max():.1e}; control: {control.max():.1e}"
    )
    if drift.max() <= LIMIT:
        print("passed")
        return 0
    if control.max() <= LIMIT:
        print("failed: rounding does not explain the difference")
        return 1
    print("undecided: stock PyTorch drifts from itself too; lower --lr or --steps")
    return 2


if __name__ == "__main__":
    sys.exit(main())
