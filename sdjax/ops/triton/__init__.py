"""The GPU's kernels, in Triton. Importing any of them needs the `triton` package, so callers import them late."""
