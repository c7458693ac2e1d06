"""What is known of prompts that have been seen before: whose they were, and who has them."""
