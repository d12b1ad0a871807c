"""The ops, a folder to a family."""
