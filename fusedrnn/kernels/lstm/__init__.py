"""The LSTM's hand-written Triton kernels, as an `ops.scan.op.Kernel`."""

from fusedrnn.kernels.lstm.passes import backward, empty_results, forward

__all__ = ["backward", "empty_results", "forward"]
