"""The operations that have kernels, such as linear and paged attention.

Each file here has an operation's interface and its reference in plain XLA. `cpu/` and `triton/` each have a back end's
kernels, and a `table.py` that lists them. `dispatch.py` looks an operation up, and `backend.py` chooses the table.
"""
