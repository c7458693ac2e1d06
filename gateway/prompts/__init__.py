"""What a request's body means for scheduling: its size, its prefix, and where it may be cut."""
