"""The LSTM's hand-written Triton kernels, as an `ops.scan.op.Kernel`."""

from fusedrnn.kernels.lstm.passes import backward, by_input, empty_gradients, empty_results, forward

__all__ = ["backward", "by_input", "empty_gradients", "empty_results", "forward"]
