"""The run folder: checkpoints, logs and progress."""
