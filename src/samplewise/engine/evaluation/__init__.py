"""Using the model without training it: evaluation, prediction, validation, and the moving average."""
