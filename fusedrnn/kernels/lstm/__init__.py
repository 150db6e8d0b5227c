"""The LSTM's hand-written Triton kernels. `passes` offers them as an `ops.scan.op.Kernel`."""
