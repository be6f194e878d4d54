"""The training loop, and everything that reads or writes a run folder."""
