"""Clipping by the Euclidean norm, of slices or of a whole pytree.

The scaling in `clip_by_global_norm` is left to XLA. As a kernel it is quicker alone, but an
optimiser's update then takes 1.4 times as long, and holds another copy of the leaves.
"""
