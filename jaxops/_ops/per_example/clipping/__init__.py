"""Measures each example's gradient from its factors, scales it to the bound, and adds them up.

`xla.py` is the op. `grams.py` gets the norms from Gram matrices, with the most that rounding could
hide in them, and `matmuls.py` bounds the rounding of each matmul. `cancelling.py` takes a closer
look at the examples whose tokens cancel. The bound holds for three reasons: the arrays that are
measured are those that are added, each norm is raised by all that it could hide, and no example's
values decide how another is scaled.

This half is an op of its own, so that it knows its platform and needs no rules for an Explicit
mesh. Its derivatives are those of exact clipping. `tests/test_clipped_grad_programs.py` guards what
it does to keep XLA from copying a factor.
"""
