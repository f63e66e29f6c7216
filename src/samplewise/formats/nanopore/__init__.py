"""Nanopore signal, its labels, and the sequences that are called from it."""
