"""The operations that have kernels, such as linear and paged attention, and all that depends on the platform."""
