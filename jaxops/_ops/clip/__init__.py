"""Clipping by the Euclidean norm, of slices or of a whole pytree."""
