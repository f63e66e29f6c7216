"""Readers and writers of data files. They know nothing of training."""
