"""One file for each job that the trainer knows."""
