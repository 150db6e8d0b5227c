"""A machine's results file: its name, and a run for each way of running it."""

import json
import re

from benchmarks import machine

VERDICTS = {"check": "`fusedrnn check`", "train": "`train lm` on Triton", "tests": "The GPU tests"}


def save(folder, device, *, afresh=False, **fields):
    """Set these fields of this machine's run, and return the run. Its other runs stay as they are."""
    name, setup = machine.hardware(device)
    path = folder / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"machine": name, "runs": {}}
    if afresh or setup not in results["runs"]:
        results["runs"][setup] = {"rows": [], "failed": {}}
    results["runs"][setup].update(versions=machine.versions(device), **fields)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # a run may be stopped at its time limit
    partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)
    return results["runs"][setup]


def add_row(folder, device, row):
    """The row replaces an earlier one of the same work and precision."""
    rows = {(each["work"], each["precision"]): each for each in [*save(folder, device)["rows"], row]}
    save(folder, device, rows=list(rows.values()))


def load(folder):
    """Every machine's runs, by a title that names the hardware."""
    files = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json")))
    return {f"{each['machine']} ({setup})": run for each in files for setup, run in each["runs"].items()}


def describe(row):
    parts = [f"{row['work']} [{row['precision']}, {row['backend']}]: {row['ms']} ms"]
    parts += [f"{peer['ms'] / row['ms']:.2f}x {name}" for name, peer in row["peers"].items()]
    parts += [f"no time for {name} ({why})" for name, why in row.get("failed_peers", {}).items()]
    return "; ".join(parts + row.get("warnings", []))


def notes(run):
    """A sentence for each part of a run that is not a row."""
    lines = [f"{name} {run[part]}." for part, name in VERDICTS.items() if part in run]
    if sweep := run.get("sweep"):
        lines.append(
            f"The sweep of {sweep['cases']} random calls: the median is {sweep['median']:.2f}× stock, "
            f"and the worst {sweep['worst']:.2f}× ({sweep['worst_case']})."
        )
    if counts := run.get("test_counts"):
        lines.append(f"Of those tests: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
    for field, text in (("failed", "These benchmarks failed"), ("out_of_time", "No time was left for")):
        if names := [f"`{test.rpartition('::')[2]}`" for test in run.get(field, ())]:
            lines.append(f"{text}: {', '.join(names)}.")
    return lines


def summary(run):
    reasons = [f"{name}: {why}" for name, why in (run["failed"] | run.get("failed_tests", {})).items()]
    return [*reasons, *map(describe, run["rows"]), *notes(run)]
