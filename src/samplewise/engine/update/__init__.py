"""One update of a phase: accumulate the gradient, reduce it, judge it, and step."""
