"""The portable arithmetic that the families of ops share."""
