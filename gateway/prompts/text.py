"""A prompt's text, whatever shape it came in."""

from dataclasses import dataclass, field
from typing import Any

from gateway.prompts.body import Body


@dataclass(slots=True)
class PromptText:
    # One piece for the tools and one for each message, in the order that a template puts them.
    pieces: list[bytes] = field(default_factory=list)
    # Set instead for a prompt that came as token ids.
    ids: list[int] | None = None
    prompts: int = 1
    media_parts: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


def prompt_text(body: Body) -> PromptText:
    """Anything malformed is passed over: it is the backend that says what is wrong with it."""
    text = PromptText()
    if not body.is_chat:
        _read_prompt(body.get("prompt"), text)
        return text
    for name in ("tools", "documents"):
        if name in body.fields:
            text.pieces.append(bytes(body.fields[name]))
    for message in body.get("messages"):
        if isinstance(message, dict):
            parts = [str(message.get("role")), *_content(message.get("content"), text)]
            if calls := message.get("tool_calls"):
                parts.append(str(calls))
            text.pieces.append(_encode("\n".join(parts)))
    return text


def _read_prompt(prompt: Any, text: PromptText) -> None:
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = prompt if is_list else [prompt]
    text.prompts = len(prompts)
    if isinstance(prompts[0], list):
        text.ids = [i for each in prompts if isinstance(each, list) for i in each]
    else:
        text.pieces = [_encode(each) for each in prompts if isinstance(each, str)]


def _content(content: Any, text: PromptText) -> list[str]:
    strings = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            kind = part.get("type", "text")
            if kind in ("text", "input_text", "output_text", "refusal"):
                part = part.get("text", part.get("refusal"))
            if not isinstance(part, str):
                text.media_parts += 1
        if isinstance(part, str):
            strings.append(part)
    return strings


def _encode(string: str) -> bytes:
    return string.encode(errors="replace")
