"""Message passing: a gather and a segment reduction, in one op."""
