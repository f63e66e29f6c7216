"""Making a scalar loss or metric exact when its batch is split.

`F.cross_entropy(...)` has divided by its micro-batch's own count, and forgotten that count. Three steps recover it:

1. `tracing` notes how each scalar of a pass was computed: from which means and sums, and by what arithmetic.
2. `readings` decides, once, what each of those stands for, by `trials` on a few examples together and apart. That
   tells a count from a constant and a penalty from a sum over the batch, and it finds a loss that couples examples.
3. In every pass, `forms` turns the traced scalar and its reading into totals and counts, as `sw.Mean` has them.

`reader.ScalarReader` drives the three.
"""
