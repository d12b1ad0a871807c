"""The sum of each example's clipped gradient, without forming those gradients.

`api.py` traces one example's gradient once. For each microbatch, `factoring` finds its factors
under `vmap`, and `clipping` measures, scales and adds them.
"""
