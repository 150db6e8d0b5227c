"""Recurrences on a CPU. `passes` emits the code of a loop's passes, and one of two drivers runs it.

The `engine` has time outermost, and calls a loop's `row_work` between its products. A loop with `strips` has
time innermost, in its `strip_work`. A loop of `narrow` rows needs neither: it has vectors across its rows.
"""

from fusedrnn.cpu.runtime.matmul import matmul
from fusedrnn.cpu.runtime.recurrence import Packing
from fusedrnn.cpu.scan.launch import Ends, Launch, MatrixPlace, Place, Shape, run_loops
from fusedrnn.cpu.scan.strips import run_strips

__all__ = ["Ends", "Launch", "MatrixPlace", "Packing", "Place", "Shape", "matmul", "run_loops", "run_strips"]
