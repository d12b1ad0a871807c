"""Dot products and the dense layer."""
