"""The saved state of a run: what it is, writing it, and resuming from it."""
