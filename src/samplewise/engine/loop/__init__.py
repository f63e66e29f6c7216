"""What drives a run: the next batch, the step, what is due, callbacks, signals and reports."""
