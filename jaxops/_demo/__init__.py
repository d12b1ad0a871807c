"""The classifier that `python -m jaxops` trains."""
