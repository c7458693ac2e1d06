"""Reads other engines' answers, which keep to fewer of OpenAI's rules than vLLM's do."""

from tests.support import answers
from tests.support.chaos_requests import from_message, from_named_events, from_response


def seen_in(response):
    """Ollama and MLX repeat the role in each chunk, and llama.cpp's last choice has the usage."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("application/json"):
        body = response.json()
        if "choices" in body:
            return answers.from_whole(body)
        return (from_message if "content" in body else from_response)(body)
    *chunks, last = answers.events(response.content)
    if "type" in chunks[0]:
        return from_named_events(response.content)
    assert last == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1, last
    whole = {"usage": chunks[-1]["usage"]} if chunks[-1].get("usage") else {}
    return answers.from_whole(whole | {"choices": [c for each in chunks for c in each["choices"]]})
