"""The vocabulary and numbers of CNTK and TF-Slim, as factories of the public objects."""
