"""Finds the factors of one example's gradient, without forming it.

The gradient of a dense layer's weight is `x.T @ g`, for its input `x` and its output's cotangent
`g`. With few tokens, those two *factors* are far smaller than their product. `interpreter.py` runs
the traced gradient one equation at a time, and notes for each array how it could be held:

- `contractions.py`: a matmul, a convolution or a scatter starts a *term* (`terms.py`).
- `primitives.py`: sums, casts, scales and rearrangements pass terms on. Anything else *forms* the
  gradient, and gives `explain.py` the reason.
- `layouts.py`: a parameter that is sliced or joined has its terms in blocks.
- `loops.py`: a scan stacks the factors of its steps.
- `convolutions.py`: a CPU runs convolutions in other forms than JAX gives them.
"""
