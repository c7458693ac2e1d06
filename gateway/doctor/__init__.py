"""Checks a fleet and its configuration. Each check is a file, and `examine` runs them in order."""
