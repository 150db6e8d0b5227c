"""Each op in plain PyTorch: the oracle of the tests, and the back end of last resort."""
