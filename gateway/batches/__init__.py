"""OpenAI's Batch API: stores files and batches, and runs them. docs/batches.md has the format."""
