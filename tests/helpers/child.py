"""Running a function of the tests in a fresh process."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_CALL = """
import importlib, json, sys
module, name, args = json.loads(sys.argv[1])
print(json.dumps(getattr(importlib.import_module(module), name)(*args)))
"""


def start_child(function, *args, env=None):
    """Start `function(*args)`, a module-level function, with Triton's interpreter off."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", _CALL, json.dumps([function.__module__, function.__name__, args])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment | (env or {}), **pipes)


def result_of(child, timeout=900):
    """What the child's function returned, through JSON."""
    try:
        out, err = child.communicate(timeout=timeout)
    finally:
        child.kill()
    assert child.returncode == 0, err[-6000:]
    return json.loads(out.splitlines()[-1])


def in_child(function, *args, env=None):
    """Compiling for a card needs this: Triton fixes its mode and target once in a process."""
    return result_of(start_child(function, *args, env=env))
