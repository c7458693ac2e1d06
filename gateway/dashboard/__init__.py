"""A static page, and the data that it reads from /admin."""
