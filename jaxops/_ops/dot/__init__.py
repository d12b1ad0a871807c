"""Dot products and the dense layer. XLA runs them at full speed, so they have no kernel."""
