"""Reductions and softmaxes over the rows that share an id."""
