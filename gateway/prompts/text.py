"""A prompt's text, whatever shape it came in."""

from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from gateway.apis.body import Body, decode_value

# Media is never fetched or decoded, so these are only typical.
TOKENS_PER_IMAGE = 576
_AUDIO_CHARACTERS_PER_TOKEN = 1700
# A part's type, or on a part that has none, its field. Agents often add new kinds, nearly all text.
MEDIA_KINDS = frozenset(
    """
    image image_url image_pil image_embeds input_image audio audio_url
    audio_embeds input_audio video video_url video_embeds input_video vision_chunk prompt_embeds
    file input_file
    """.split()
)
_TEXT_FIELDS = """
    role name text refusal thinking arguments input content output summary tools action
""".split()
_REASONING_KINDS = ("thinking", "reasoning")
_DEEPEST = 4
_MAY_HOLD_TEXT = frozenset((str, dict, list))


@dataclass(slots=True)
class PromptText:
    # One piece for the tools and one for each message, in the order that a template puts them.
    pieces: list[bytes] = field(default_factory=list)
    # Set instead for a prompt that came as token ids.
    ids: list[int] | None = None
    prompts: int = 1
    media_parts: int = 0
    media_tokens: int = 0
    # Earlier answers' reasoning is in no piece, since most templates drop most of it.
    reasoning_size: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


def prompt_text(body: Body) -> PromptText:
    """Anything malformed is passed over: it is the backend that says what is wrong with it."""
    text, (turns, is_conversation) = PromptText(), body.api.prompt(body)
    if not is_conversation:
        _read_prompt(turns, text)
        return text
    if isinstance(turns, list) and turns and isinstance(turns[0], list):
        text.prompts = len(turns)  # A batch of conversations.
    for name in ("tools", "documents"):
        if name in body.fields:
            text.pieces.append(bytes(body.fields[name]))
    system = body.get(body.api.system_field)
    if isinstance(turns, list):
        turns = [turn for turn in turns if type(turn) is dict or type(turn) is list]
    for turn in (system, *turns) if isinstance(turns, list) else (system, turns):
        if strings := _strings(turn, text, _DEEPEST):
            text.pieces.append(_encode("\n".join(strings)))
    return text


def added_text(messages: bytes, media_parts: int) -> PromptText:
    """Only that of the messages which a turn adds. `media_parts` were in the turns before."""
    text = PromptText(media_parts=media_parts)
    for turn in decode_value("messages", messages):
        if isinstance(turn, dict) and (strings := _strings(turn, text, _DEEPEST)):
            text.pieces.append(_encode("\n".join(strings)))
    return text


def turn_text(turn: dict[str, Any]) -> bytes:
    return _encode("\n".join(_strings(turn, PromptText(), _DEEPEST)))


def _read_prompt(prompt: Any, text: PromptText) -> None:
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = prompt if is_list else [prompt]
    text.prompts = len(prompts)
    if isinstance(prompts[0], list):
        text.ids = [i for each in prompts if isinstance(each, list) for i in each]
    else:
        text.pieces = [_encode(each) for each in prompts if isinstance(each, str)]


def _strings(value: Any, text: PromptText, depth: int) -> list[str]:
    """Only what the model reads: a marker such as `cache_control` moves from turn to turn."""
    if isinstance(value, str):
        # Claude Code sends this with a new value each time, and vLLM takes it out.
        return [] if value.startswith("x-anthropic-billing-header") else [value]
    if isinstance(value, list) and depth:
        parts = [part for part in value if type(part) in _MAY_HOLD_TEXT]
        return [string for part in parts for string in _strings(part, text, depth - 1)]
    if not isinstance(value, dict):
        return []
    if "role" not in value and (kind := media_kind(value)):
        return [_count_media(value, kind, text)]
    if len(value) == 2 and type(value.get("content")) is type(value.get("role")) is str:
        return [value["role"], _without_reasoning(value["role"], value["content"], text)]
    if reasoning := value.get("reasoning") or value.get("reasoning_content"):
        text.reasoning_size += len(reasoning) if isinstance(reasoning, str) else 0
    strings = []
    for name in _TEXT_FIELDS:
        if (part := value.get(name)) is not None:
            is_data = name == "tools" or isinstance(part, dict)
            strings += [str(part)] if is_data else _strings(part, text, depth)
    if calls := value.get("tool_calls"):
        strings.append(str(calls))
    if value.get("type") in _REASONING_KINDS:
        text.reasoning_size += sum(map(len, strings))
        return []
    return [_without_reasoning(value.get("role"), string, text) for string in strings]


def _without_reasoning(role: Any, string: str, text: PromptText) -> str:
    """With no reasoning parser, it comes back as the start of an answer's text."""
    if role != "assistant":
        return string
    reasoning, _, rest = string.rpartition("</think>")
    text.reasoning_size += len(reasoning)
    return rest


def media_kind(part: dict[str, Any]) -> str | None:
    """vLLM goes by a part's fields when it has no type, and also when it has a `uuid`."""
    kind = part.get("type")
    if isinstance(kind, str) and kind in MEDIA_KINDS:
        return kind
    by_field = MEDIA_KINDS & part.keys() if kind is None or "uuid" in part else ()
    return min(by_field, default=None)


def _count_media(part: dict[str, Any], kind: str, text: PromptText) -> str:
    """Returns a stand-in for it, so that prefixes with different media differ."""
    data = _encode(str({name: v for name, v in part.items() if name != "cache_control"}))
    by_length = len(data) // _AUDIO_CHARACTERS_PER_TOKEN if "audio" in kind else 0
    text.media_parts += 1
    text.media_tokens += max(by_length, TOKENS_PER_IMAGE)
    return f"{crc32(data):x}"


def _encode(string: str) -> bytes:
    return string.encode(errors="replace")
