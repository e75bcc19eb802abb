"""The front end: it owns text, request ids, seeds, outputs and statistics."""
