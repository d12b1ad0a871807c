"""The mechanism that every op shares. It knows no op."""
