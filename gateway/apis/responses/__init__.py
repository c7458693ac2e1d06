"""OpenAI's /v1/responses, which is served as a chat where it can be, and otherwise forwarded."""
