"""The portable arithmetic that the families of ops share.

A portable rule cannot try again when a value overflows, so it always takes a safe form. The
cheapest one depends on the target:

- Sums, L2 norms and moments of float32 or half types are added in float64 on a CPU or a GPU, even
  with x64 off. On a TPU, and for float64, they are scaled by a power of two.
- Products use extended numbers (`extended.py`), whose mantissas are float64 on a CPU. A rule that
  is differentiated uses pairs of them, for a value and its tangent, so derivatives keep the range.
- The gradient of `reduce_prod` divides the whole product by each factor. It counts zeros,
  infinities and NaN apart, so it never divides by one. Its second derivative, and the other
  products, multiply what comes before an element by what comes after.
- The totals of a scan's blocks go through `lax.reduce_window`, which XLA folds in order on a CPU or
  a GPU. A TPU takes `lax.associative_scan`, and so does any differentiated rule but a product's.

The form also decides which arrays XLA writes out. On a GPU, it writes the operands of a reduction
that has two results, so two sums travel as one complex number. On a CPU, it writes a float64 array
that two steps read, so only the sums themselves are in float64.
"""
