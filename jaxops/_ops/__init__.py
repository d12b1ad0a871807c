"""The ops, a file to a family, and the arithmetic that they share."""
