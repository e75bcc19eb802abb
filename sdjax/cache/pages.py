"""The arithmetic of pages, for code that uses no JAX."""


def pages_for(slots: int, page_size: int) -> int:
    """Returns how many pages it takes to hold this many tokens."""
    return -(-slots // page_size)
