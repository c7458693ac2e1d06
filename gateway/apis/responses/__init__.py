"""OpenAI's /v1/responses, which is forwarded."""
