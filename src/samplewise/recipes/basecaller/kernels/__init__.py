"""The recursions of the losses and decoders, compiled for the CPU by Numba.

A frame's work is a few hundred multiplications, which is less than the cost of one call to PyTorch. Each kernel takes
one window at a time, so its result does not depend on the rest of the batch, or on the number of threads.
"""
