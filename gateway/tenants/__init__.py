"""Who is calling, what they may ask for, and how much."""
