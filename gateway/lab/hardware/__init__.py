"""Profiles of engines on GPUs: built in, derived from data sheets, or saved in a file."""
