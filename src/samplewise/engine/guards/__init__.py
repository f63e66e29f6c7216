"""Checks that keep ordinary PyTorch code from giving a wrong run."""
