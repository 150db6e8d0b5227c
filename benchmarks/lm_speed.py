"""Tokens a second of `train lm`, in this checkout and at an earlier commit.

python -m benchmarks.lm_speed e577808 WIKITEXT_2_FOLDER

Further flags go to the trainer. The two sides take turns, after one short run each that compiles the kernels.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commits import ROOT, files_at


def tokens_a_second(checkout, data, steps, flags):
    """The speed that the trainer reports, which leaves out reading the text and validation."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fusedrnn", "train", "lm", "--data", data, "--out", out, "--no-plot"]
        command += ["--max-steps", str(steps), *flags]
        log = subprocess.check_output(command, cwd=checkout, text=True)  # `-m` imports from that folder first
    return float(re.findall(r"trained on ([\d,]+) tokens a second", log)[-1].replace(",", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()

    with files_at(arguments.commit) as earlier:
        _, *rounds = [
            [
                tokens_a_second(checkout, arguments.data.resolve(), steps, flags)
                for checkout in (ROOT, earlier)
            ]
            for steps in [2] + [arguments.steps] * arguments.rounds
        ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"tokens a second: {ours:,.0f} here, {theirs:,.0f} at {arguments.commit}: {ours / theirs:.2f}×")


if __name__ == "__main__":
    main()
