"""Recurrences on a CPU: one `engine` for all of them, which calls the `row_work` emitted for each."""

from fusedrnn.cpu.runtime.matmul import matmul
from fusedrnn.cpu.runtime.recurrence import Packing
from fusedrnn.cpu.scan.launch import Ends, Launch, MatrixPlace, Place, Shape, run_loops

__all__ = ["Ends", "Launch", "MatrixPlace", "Packing", "Place", "Shape", "matmul", "run_loops"]
