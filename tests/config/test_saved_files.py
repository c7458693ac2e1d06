"""Files of backends and of keys read the same however they were saved."""

import pytest

from gateway.backends.discovery import from_file
from gateway.cli.main import build_parser
from gateway.cli.overrides import Overrides
from gateway.config import load_settings
from gateway.errors import UsageError

LISTS = [
    "# My fleet\ngpu1:8000 # The old one\nhttp://gpu2:8000/v1\n",
    "# My fleet\nbackends:\n  - gpu1:8000 # The old one\n  - url: gpu2:8000\n",
    "gpu1:8000;gpu2:8000;\n;;\n",
    "gpu1:8000\n\ufeff# Another file, joined on\ngpu2:8000",
]


@pytest.fixture
def save(tmp_path):
    def call(text, end="\n", encoding="utf-8"):
        (path := tmp_path / "file").write_bytes(text.replace("\n", end).encode(encoding))
        return path

    return call


@pytest.mark.parametrize("text", LISTS)
@pytest.mark.parametrize(("end", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-16")])
def test_a_backends_file_reads_as_a_clean_one(save, text, end, encoding):
    backends = from_file(save(text, end, encoding))
    assert [backend.url for backend in backends] == ["http://gpu1:8000", "http://gpu2:8000"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("My fleet\ngpu1:8000", "line 1: 'My'"),
        ("URL\ngpu1:8000", "line 1: 'URL'"),
        ("gpu1:8000\ngpu2:8000,decode", "line 2: 'decode'"),
        ("gpu1 8000", "line 1: '8000'"),
    ],
)
def test_a_word_that_is_no_address_does_not_become_a_backend(save, text, cause):
    with pytest.raises(UsageError, match=cause):
        from_file(save(text))


def test_hosts_need_no_port(save):
    assert len(from_file(save("gpu1 gpu2\ngpu3"))) == 3


def test_a_comment_in_a_file_of_keys_ends_at_a_carriage_return(save):
    def keys(end):
        environment = {"TAICHI_API_KEY_FILE": str(save("key-1 # Ann's\nkey-2\n", end))}
        arguments = build_parser().parse_args(["serve", "--backend", "gpu1:8000"])
        return load_settings(None, Overrides(arguments, environment).values).api_keys

    assert keys("\r") == keys("\n") and len(keys("\r")) == 2
