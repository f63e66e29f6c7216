"""For each recipe, `make(folder)` writes tiny data in its real format, and returns arguments to train and predict."""
