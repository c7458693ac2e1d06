"""Responses that a backend keeps, for a later request to read or to continue."""
