"""A machine's results file: its name, and a run for each way of running it."""

import json
import re

from benchmarks import machine


def save(folder, device, **fields):
    """Set these fields of this machine's run. Its other runs stay as they are."""
    name, setup = machine.hardware(device)
    path = folder / f"{'-'.join(re.findall('[a-z0-9]+', name.lower()))}.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"machine": name, "runs": {}}
    results["runs"].setdefault(setup, {}).update(versions=machine.versions(device), **fields)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")  # a run may be stopped at its time limit
    partial.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


def load(folder):
    """Every machine's runs, by a title that names the hardware."""
    files = (json.loads(path.read_text(encoding="utf-8")) for path in sorted(folder.glob("*.json")))
    return {f"{each['machine']} ({setup})": run for each in files for setup, run in each["runs"].items()}
