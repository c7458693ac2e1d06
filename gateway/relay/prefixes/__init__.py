"""Calls that only fill a backend's prefix cache, ahead of the request itself."""
