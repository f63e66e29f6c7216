"""The trainer: objectives, the update, phases, evaluation and the loop."""
