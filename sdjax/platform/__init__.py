"""The machine: its devices, their memory and their limits."""
