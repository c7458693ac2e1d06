"""What request logs say of a period, and what plain routing would have made of its peak."""
