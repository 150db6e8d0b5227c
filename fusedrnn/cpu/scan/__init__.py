"""Compiled cells on a CPU: one `engine` for all of them, which calls the `row_work` emitted for each."""

from fusedrnn.cpu.runtime.matmul import matmul
from fusedrnn.cpu.runtime.recurrence import Packing
from fusedrnn.cpu.scan.launch import Ends, Launch, MatrixPlace, Place, run_loop

TAKES_CARRIES = True  # see `loop_types.Carry`

__all__ = ["TAKES_CARRIES", "Ends", "Launch", "MatrixPlace", "Packing", "Place", "matmul", "run_loop"]
