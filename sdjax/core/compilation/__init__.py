"""Compiles the runner's programs, and keeps them between engines and processes."""
