"""The run folder: checkpoints, the metrics log, and the migration of older formats."""
