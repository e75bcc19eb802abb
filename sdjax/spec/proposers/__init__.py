"""One file for each drafting method."""
