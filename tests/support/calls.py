"""The manual's table of calls, and each of its rows as the requests that a user would write."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import answers
from tests.support.chaos_requests import from_message, from_named_events, from_response

PATHS = {
    "chat": "chat/completions",
    **{api: api for api in ("completions", "messages", "responses")},
}
PLACES = ["the old harbour of the small town", "a quiet beach near the long road"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome", "Oslo"]}, "place": {"enum": PLACES}},
    "required": ["city", "place"],
    "additionalProperties": False,
}
# Half red and half blue, eight pixels a side.
PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAFElEQVR42mP4"
    "z8AAR0jM/wxDSwIA6TA/wcg4RrMAAAAASUVORK5CYII="
)


def table():
    """Its rows, each as a dict from the column's name to the cell's text."""
    page = (Path(__file__).parents[2] / "docs/streams.md").read_text()
    lines = re.search(r"^\| Call \|.*?\n\n", page, re.MULTILINE | re.DOTALL)[0].splitlines()[:-1]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(head, row, strict=True)) for row in rows]


@dataclass(frozen=True)
class Call:
    api: str
    streamed: bool
    kind: str

    @classmethod
    def all_of(cls, row):
        apis = PATHS if row["Call"] == "all four" else row["Call"].split(", ")
        ways = {"on": [True], "off": [False], "either": [True, False]}[row["`stream`"]]
        return [cls(api, streamed, row["With"]) for api in apis for streamed in ways]

    @property
    def path(self):
        return f"/v1/{PATHS[self.api]}"

    def body(self, text, limit, link="file:picture.png"):
        body = {"model": "emulated", "stream": self.streamed, "temperature": 0}
        body["max_output_tokens" if self.api == "responses" else "max_tokens"] = limit
        if self.api == "completions":
            body["prompt"] = text
        else:
            content = [self._image(link), self._text(text)] if "image" in self.kind else text
            turns = [{"role": "user", "content": content}]
            body["input" if self.api == "responses" else "messages"] = turns
        return body | self._extras()

    def read(self, response):
        """What its client has: the reasoning, the text and the calls; and its error, if any."""
        is_stream = response.headers["content-type"].startswith("text/event-stream")
        if self.kind == "`n` > 1":
            chunks = answers.events(response.content) if is_stream else [response.json()]
            choices = [c for chunk in chunks if "choices" in chunk for c in chunk["choices"]]
            texts = {each["index"]: "" for each in choices}
            for each in choices:
                said = each.get("delta") or each.get("message") or {}
                texts[each["index"]] += each.get("text") or said.get("content") or ""
            return ("", texts, []), (chunks[-1] != "[DONE]" and chunks[-1].get("error")) or None
        if self.api in ("chat", "completions"):
            seen = answers.from_response(response)
        elif is_stream:
            seen = from_named_events(response.content)
        else:
            seen = (from_message if self.api == "messages" else from_response)(response.json())
        return (seen.reasoning, seen.text, seen.tool_calls), seen.error

    def _text(self, text):
        return {"type": "input_text" if self.api == "responses" else "text", "text": text}

    def _image(self, link):
        is_inline = self.kind == "inline images"
        url = f"data:image/png;base64,{PNG}" if is_inline else link
        if self.api == "messages":
            inline = {"type": "base64", "media_type": "image/png", "data": PNG}
            return {"type": "image", "source": inline if is_inline else {"type": "url", "url": url}}
        if self.api == "responses":
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        return {"type": "image_url", "image_url": {"url": url}}

    def _extras(self):
        function, named = {"name": "visit", "parameters": SCHEMA}, {"name": "s", "schema": SCHEMA}
        match self.kind, self.api:
            case "plain text" | "inline images" | "linked images", _:
                return {}
            case "reasoning" | "hidden reasoning", _:
                hidden = {"include_reasoning": False} if "hidden" in self.kind else {}
                return {"chat_template_kwargs": {"enable_thinking": True}} | hidden
            case "tools" | "required tools", "messages":
                choice = {"type": "auto" if self.kind == "tools" else "any"}
                return {"tools": [{"name": "visit", "input_schema": SCHEMA}], "tool_choice": choice}
            case "tools" | "required tools", _:
                tool = function if self.api == "responses" else {"function": function}
                choice = "auto" if self.kind == "tools" else "required"
                return {"tools": [{"type": "function"} | tool], "tool_choice": choice}
            case "a schema", "messages":
                return {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
            case "a schema", "responses":
                return {"text": {"format": {"type": "json_schema"} | named}}
            case "a schema", _:
                return {"response_format": {"type": "json_schema", "json_schema": named}}
            case "a presence penalty", _:
                return {"presence_penalty": 1.5}
            case "`n` > 1", _:
                return {"n": 2, "temperature": 1, "seed": 1}
        raise ValueError(f"the table has a row that no test knows: {json.dumps(self.kind)}")
