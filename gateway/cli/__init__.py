"""Flags in, one call out. A command imports what it runs only when it runs, so --help is quick."""
