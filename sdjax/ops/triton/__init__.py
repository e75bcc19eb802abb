"""The GPU's kernels, in Triton. Only `table.py` can be imported without the `triton` package."""
