"""Acceptance rules other than the default, which is in `spec/step.py`. Each has a file, and `choice.py` picks one."""
