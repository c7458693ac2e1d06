"""The model's own tokenizer and chat template."""

import json
import re
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from gateway.apis.body import Body

_WORTH_SPLITTING = 1000
_COUNTS_KEPT = 100_000


class ModelTokenizer:
    def __init__(self, source: str) -> None:
        """`source` is a folder or a name on the Hugging Face Hub. This can block, and raise."""
        import tokenizers

        from gateway.prompts.sandbox import Sandbox

        path = _fetch(source, "tokenizer.json")
        if path is None:
            raise FileNotFoundError("no tokenizer.json")
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        self._boundary = _boundary(json.loads(path.read_bytes()).get("added_tokens") or [])
        self._added = len(self._tokenizer.encode("", add_special_tokens=True))
        # Counts by a hash of the text. Two generations make a cheap LRU that threads can share.
        self._counts: dict[int, int] = {}
        self._older_counts: dict[int, int] = {}

        path = _fetch(source, "tokenizer_config.json")
        config = json.loads(path.read_bytes()) if path else {}
        self._special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        path = _fetch(source, "chat_template.jinja")
        template = path.read_text(encoding="utf-8") if path else config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        # This tag only marks the assistant's turns for training.
        template = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template or "")
        self._template = environment.from_string(template) if template else None
        self._globals = {**environment.globals, **self._special_tokens}

    def count(self, body: Body, cache: str = "") -> int | None:
        """`None` when only the backend can tell."""
        add_special = body.get("add_special_tokens")
        if not body.is_chat:
            prompt = body.get("prompt")
            prompts = prompt if isinstance(prompt, list) else [prompt]
            return sum(self._length(each, add_special is not False, cache) for each in prompts)
        # A client's own template is code, and we do not run it.
        if self._template is None or body.get("chat_template"):
            return None
        variables = {
            **self._globals,
            **(body.get("chat_template_kwargs") or {}),
            "messages": [_plain_message(message) for message in body.get("messages")],
            "tools": body.get("tools"),
            "documents": body.get("documents"),
            "add_generation_prompt": body.get("add_generation_prompt") is not False,
        }
        # As `render`, without its slow copy of the globals.
        parts = self._template.root_render_func(self._template.new_context(variables, shared=True))
        return self._length("".join(parts), bool(add_special), cache)

    def count_text(self, pieces: list[bytes], cache: str = "") -> int:
        return sum([self._length(piece.decode(), False, cache) for piece in pieces])

    def _length(self, text: str, add_special: bool, cache: str) -> int:
        """No token spans a special one, so a chat's earlier turns need not be tokenized again."""
        boundary = self._boundary if len(text) > _WORTH_SPLITTING else None
        starts = [match.start() for match in boundary.finditer(text)] if boundary else []
        tokens = self._added if add_special else 0
        for start, end in pairwise([0, *starts, len(text)]):
            part = text[start:end]
            count = self._counts.get(key := hash((cache, part)))
            if count is None:
                count = self._older_counts.get(key)
                if count is None:
                    count = len(self._tokenizer.encode(part, add_special_tokens=False))
                if len(self._counts) >= _COUNTS_KEPT:
                    self._older_counts, self._counts = self._counts, {}
                self._counts[key] = count
            tokens += count
        return tokens


def _boundary(added: list[dict[str, Any]]) -> re.Pattern[str] | None:
    """Matches the special tokens before which text can be split with no change to its tokens."""
    inner = {character for token in added for character in token["content"][1:]}
    firm = [
        token["content"]
        for token in added
        if token["special"]
        and not (token["lstrip"] or token["single_word"] or token["normalized"])
        # No other added token may run into it.
        and token["content"][0] not in inner
    ]
    firm.sort(key=len, reverse=True)
    return re.compile("|".join(map(re.escape, firm))) if firm else None


def _fetch(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        return path if (path := Path(source, name)).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError):
        return None


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """As vLLM gives it to a template: text parts joined, and tool arguments parsed."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(p if isinstance(p, str) else p.get("text", "") for p in content)
    plain = message | {"content": content}
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_parsed_call(call) for call in calls]
    return plain


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.loads(call["function"].get("arguments") or "{}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which would change the count.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
