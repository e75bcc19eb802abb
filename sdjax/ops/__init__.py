"""The two heavy operations, linear and paged attention, and all that depends on the platform."""
