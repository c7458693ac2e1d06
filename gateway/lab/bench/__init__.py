"""A load generator for any OpenAI-compatible URL."""
