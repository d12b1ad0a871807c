"""Message passing: a gather and a segment reduction, in one op.

If a call reads under an eighth of a table's rows, `tables.py` makes those a table of their own. XLA
gathers them, and computes no others. For the gradient, repeated ids are merged and then scattered
once, which XLA does in place inside a loop.
"""
