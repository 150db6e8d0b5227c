"""What `LSTM`, `GRU` and `RNN` add to a scan: stacking, PyTorch's own op, and short calls."""
