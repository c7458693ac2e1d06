import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
import tiktoken

from gateway.apis import CHAT, COMPLETIONS
from gateway.apis.body import Body
from gateway.prompts.counting import TokenCounter
from gateway.prompts.text import prompt_text
from gateway.prompts.tokenizer import ModelTokenizer
from tests.support.prefixes import prefix_marks
from tests.support.stack import eventually

TEMPLATE = "{% for m in messages %}{{ bos_token }} {{ m.role }} {{ m.content }} {% endfor %}go"


def body_of(content, **fields):
    messages = content if isinstance(content, list) and "role" in content[0] else None
    messages = messages or [{"role": "user", "content": content}]
    return Body(CHAT, json.dumps({"messages": messages, **fields}).encode())


@pytest.fixture
def model(tmp_path):
    """A tokenizer with one token for each word."""
    words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": words}
    tokenizer["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture
def counter(monkeypatch):
    def no_network(name):
        raise OSError

    monkeypatch.setattr(tiktoken, "get_encoding", no_network)

    def make(source=None, backend_says=None):
        async def ask_backend(data):
            return backend_says

        made = TokenCounter(ask_backend)
        if source:
            made.load_in_background(str(source)).join()
        return made

    return make


async def count(counter, body):
    size = await counter.count(body, prompt_text(body))
    return size.tokens, size.method


async def test_the_models_own_tokenizer_and_template_are_exact(counter, model):
    for content in ("one two three", [{"type": "text", "text": t} for t in ("one", "two three")]):
        assert await count(counter(model), body_of(content)) == (6, "tokenizer")


@pytest.mark.failure_case(name="tokenizing blocks")
async def test_a_long_prompt_is_tokenized_off_the_loop(counter, model, monkeypatch):
    begun, loop_ran = threading.Event(), threading.Event()
    monkeypatch.setattr(ModelTokenizer, "count", lambda *_: begun.set() or 7 * loop_ran.wait(20))
    counting = asyncio.create_task(count(counter(model), body_of("word " * 30_000)))
    await eventually(begun.is_set)
    loop_ran.set()
    assert await counting == (7, "tokenizer")


async def test_a_tokenizer_that_disagrees_gives_way_to_the_backend(counter, model):
    made, body = counter(model, backend_says=5000), body_of("word " * 2000)
    for _ in range(3):
        made.reported(await made.count(body, prompt_text(body)), 5000)
    assert await count(made, body) == (5000, "backend")


async def test_the_backend_is_asked_only_about_long_prompts(counter):
    made = counter("no-such-model", backend_says=1234)
    assert await count(made, body_of("word " * 2000)) == (1234, "backend")
    assert (await count(made, body_of("word " * 20)))[1] == "bytes"


async def test_an_estimate_is_corrected_by_reported_counts(counter):
    made, body = counter(), body_of("날씨" * 1000)
    for _ in range(20):
        made.reported(await made.count(body, prompt_text(body)), 4000)
    assert (await count(made, body))[0] == pytest.approx(4000, rel=0.02)


async def test_tiktoken_is_used_where_it_can_be_had_and_may_panic(counter, monkeypatch):
    class Encoding:
        def encode_ordinary(self, text):
            if "odd" in text:
                raise BaseException("panic")
            return text.split()

    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: Encoding())
    made = counter("no-such-model")
    assert await count(made, body_of("a b c")) == (8, "tiktoken")
    assert (await count(made, body_of("odd")))[1] == "bytes"


async def test_a_template_cannot_leave_its_sandbox_and_a_clients_is_never_run(counter, model):
    assert (await count(counter(model), body_of("x", chat_template="hi")))[1] == "bytes"
    (model / "chat_template.jinja").write_text(
        "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    )
    assert (await count(counter(model), body_of("x")))[1] == "bytes"


@pytest.mark.parametrize(
    ("prompt", "tokens"), [([11, 12, 13], 3), ([[11, 12], [13]], 3), ("a b", 2), (["a b", "c"], 3)]
)
async def test_every_shape_of_completion_prompt(counter, model, prompt, tokens):
    body = Body(COMPLETIONS, json.dumps({"prompt": prompt}).encode())
    assert (await count(counter(model), body))[0] == tokens


def test_a_later_turn_shares_its_marks_unless_the_salt_differs():
    def marks(messages, **fields):
        body = body_of(messages, **fields)
        return [mark for mark, _ in prefix_marks(body, prompt_text(body), 1000)]

    first = [{"role": "system", "content": "rule " * 500}, {"role": "user", "content": "hi"}]
    later = [*first, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "more"}]
    assert marks(later)[:4] == marks(first) and len(marks(later)) == 6
    assert not set(marks(first)) & set(marks(first, cache_salt="other"))


def test_a_new_turn_costs_only_its_own_tokens_and_the_count_is_exact(model):
    path = model / "tokenizer.json"
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    added = [{"id": 1, "content": "<s>", "special": True, **flags}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens": added}))
    tokenizer, encoded = ModelTokenizer(str(model)), []
    inner = tokenizer._tokenizer
    tokenizer._tokenizer = SimpleNamespace(
        encode=lambda text, **k: encoded.append(text) or inner.encode(text, **k)
    )
    turns = [{"role": "user", "content": f"{n} " * 500} for n in range(21)]
    tokenizer.count(body_of(turns[:20]))
    encoded.clear()
    assert tokenizer.count(body_of(turns)) == 21 * 502 + 1
    assert sum(map(len, encoded)) < 3200
    tokenizer.count(body_of(turns), cache="another tenant's")
    assert sum(map(len, encoded)) > 21_000


async def test_half_an_emoji_is_counted_and_changes_no_earlier_mark(counter, model):
    assert await count(counter(model), body_of("one two \ud83d")) == (6, "tokenizer")
    first, tools = [{"role": "user", "content": "\\ud83d \N{GRINNING FACE}"}], [{"a": [1, 2]}]
    later = [*first, {"role": "tool", "content": "\ude00\ud83d"}]
    texts = [prompt_text(body_of(messages, tools=tools)).pieces for messages in (first, later)]
    assert texts[1] == [*texts[0], "tool\n\ufffd\ufffd".encode()]


async def test_a_backend_that_failed_to_count_is_asked_again_after_a_growing_rest(monkeypatch):
    asked, now = [], 0

    async def fails(data):
        asked.append(now)

    monkeypatch.setattr("gateway.prompts.counting.monotonic", lambda: now)
    made, body = TokenCounter(fails), body_of("word " * 2000)
    for _ in range(30):
        await count(made, body)
        now += 10
    assert asked == [0, 30, 90, 210]
