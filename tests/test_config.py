from math import inf
from pathlib import Path

import pytest

from gateway.cli.main import build_parser
from gateway.cli.serve import settings_from
from gateway.config import load_settings
from gateway.config.values import hash_key
from gateway.errors import UsageError

TEXT = "version: 1\nport: 1\nbackends: [a:1]\nclasses:\n  chat: {ttft: 2s, tpot: 50ms}\n"


def load(tmp_path, data):
    path = tmp_path / "gateway.yaml"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return load_settings(path, {})


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "config").glob("*.yaml")))
def test_the_examples_load(path):
    assert load_settings(path, {}).backends


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-16"),
        TEXT.upper(),
        TEXT.replace("  chat", "\tchat")
        .replace("2s", "2000 ms")
        .replace("[a:1]", "http://a:1/v1/"),
        TEXT.replace("version: 1", '---\nversion: "1"\nredis:'),
    ],
)
def test_ordinary_variations_read_the_same(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1", "version"),
        ("version: 2", "version"),
        ("version: 1\npolcy: taichi", "'polcy'; did you mean policy"),
        ("version: 1\nport: 1\nPort: 2", "line 3: 'Port' is given twice"),
        ("version: 1\nbackends: [{url: 'a:1', rol: decode}]", "backends.0: unknown key 'rol'"),
        ("version: 1\nbackends: ['http://me:hunter2@a']", "backends.0.url"),
        ("version: 1\nbackends: ['a:port']", "backends.0.url"),
        ("version: 1\nclasses: {chat: {ttft: 1}}", "classes.chat.ttft"),
        ("version: 1\nsliders: {decode_share: 2}", "sliders.decode_share"),
        ("version: 1\nsliders: {decode_share: .5, prefill_share: .9}", "add up to 1"),
        ("version: 1\nredis: http://:hunter2@a", "redis"),
        ("version: 1\napi_keys: ['hunter2 x']", "api_keys.0"),
        ("version: 1\nbackends: [", "line 2"),
        ("- 1", "keys and values"),
        ("a: " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_bad_file_is_one_line_that_names_the_key_and_no_secret(tmp_path, text, cause):
    with pytest.raises(UsageError) as raised:
        load(tmp_path, text)
    assert cause in str(raised.value) and "hunter2" not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_key_of_digits_is_kept_as_written(tmp_path):
    assert load(tmp_path, "version: 1\nadmin_key: 0123").admin_key.get_secret_value() == hash_key(
        b"0123"
    )


def test_flags_beat_the_environment_which_beats_the_file(tmp_path):
    load(tmp_path, TEXT)
    environment = {"TAICHI_CONFIG": str(tmp_path / "gateway.yaml"), "TAICHI_PORT": "2"}
    environment |= {"TAICHI_TPOT_SLO": "70ms", "TAICHI_DECODE": "b:1, c:1", "TAICHI_SHED": "true"}

    def settings(*flags):
        return settings_from(build_parser().parse_args(["serve", *flags]), environment)

    chat = settings().slo_classes()["chat"]
    assert (settings().port, chat.ttft, chat.tpot, chat.shed) == (2, 2, 0.07, True)
    assert [backend.label for backend in settings().backends] == ["b:1", "c:1"]
    flagged = settings("--port", "3", "--prefill", "d:1")
    assert (flagged.port, [backend.label for backend in flagged.backends]) == (3, ["d:1"])


def test_each_slo_sets_itself_unless_it_is_given(tmp_path):
    text = "version: 1\nclasses: {chat: {ttft: 2s}, agent: {ttft: off, tpot: AUTO}}"
    classes = load(tmp_path, text).slo_classes()
    chat, agent = classes["chat"], classes["agent"]
    assert (chat.ttft, chat.auto_ttft, chat.auto_tpot) == (2, False, True)
    assert (agent.ttft, agent.auto_ttft, agent.auto_tpot) == (inf, False, True)


@pytest.mark.parametrize(
    ("written", "read"),
    [("3x", (3, True)), ("2.5 X", (2.5, True)), ("20s", (20, False)), ("off", (inf, False))],
)
def test_a_longest_wait_is_a_time_or_a_multiple(tmp_path, written, read):
    text = f"version: 1\nclasses: {{chat: {{longest_wait: {written}}}}}"
    chat = load(tmp_path, text).slo_classes()["chat"]
    assert (chat.longest_wait, chat.longest_wait_is_multiple) == read


@pytest.mark.parametrize("written", ["3", "0x", "-1x", "auto", "1.000x"])
def test_a_longest_wait_that_is_neither_is_refused(tmp_path, written):
    with pytest.raises(UsageError, match=r"classes\.chat\.longest_wait: .* such as 3x"):
        load(tmp_path, f"version: 1\nclasses: {{chat: {{longest_wait: {written}}}}}")


def test_a_pasted_no_break_space_is_a_space_and_mixed_tabs_are_named(tmp_path):
    assert load(tmp_path, "version:\u00a01\nport:\u00a09").port == 9
    with pytest.raises(UsageError, match="tabs"):
        load(tmp_path, "version: 1\nclasses:\n  chat:\n\tttft: 1s\n\t  tpot: 1s")
