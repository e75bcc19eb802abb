"""What lies on the device, and the programs that run there. Nothing else in the core uses JAX."""
