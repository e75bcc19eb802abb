"""Checks and times the device that is there, offline, so that one run tells all that a bug report needs."""
