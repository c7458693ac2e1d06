"""Anthropic's /v1/messages, which is served as a chat wherever that gives the same prompt."""
