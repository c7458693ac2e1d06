"""No setting is misread into a key or into open access, and an error names where it came from."""

import shlex

import pytest

from gateway.cli.main import build_parser, main
from gateway.cli.serve import settings_from
from gateway.config.values import hash_key
from gateway.errors import UsageError


@pytest.fixture
def load(tmp_path):
    def call(text="", flags="", encoding="utf-8", **environment):
        (path := tmp_path / "gateway.yaml").write_text(
            f"version: 1\nbackends: a:1\n{text}", encoding
        )
        arguments = build_parser().parse_args(["serve", "--config", str(path), *shlex.split(flags)])
        return settings_from(arguments, environment)

    return call


def refusal(load, *arguments, **environment):
    with pytest.raises(UsageError) as raised:
        load(*arguments, **environment)
    return str(raised.value)


def keys(settings):
    return [key.get_secret_value() for key in settings.api_keys]


def hashes(*texts):
    return [hash_key(text.encode()) for text in texts]


@pytest.mark.parametrize(
    "setting",
    ["api_keys: ['%s']", "admin_key: '%s'", "backend_key: '%s'", "tenants: {a: {keys: '%s'}}"],
)
@pytest.mark.parametrize(
    "placeholder",
    "${KEY} sk-${KEY:-x} $KEY $(KEY) %KEY% os.environ/KEY {{key}} env:KEY <your-key>".split(),
)
def test_a_placeholder_is_never_a_key(load, setting, placeholder):
    assert "{env: NAME}" in refusal(load, setting % placeholder)


def test_nor_wherever_else_it_comes_from(load, monkeypatch):
    monkeypatch.setenv("KEY", "${OTHER}")
    for text in ("api_keys: [${KEY}]", "redis: redis://:${KEY}@a", "admin_key: {env: KEY}"):
        assert "{env: NAME}" in refusal(load, text)
    assert "TAICHI_API_KEY: is a placeholder" in refusal(load, TAICHI_API_KEY="$(KEY)")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("api_keys:\n  # - old", "api_keys: is empty; list a key, or remove"),
        ("API-Keys: []", "api_keys: is empty"),
        ("tenants:\n  # a: {keys: k}", "tenants: is empty"),
        ("tenants:\n  a:\n    keys: k\n    models:\n    # - m", "tenants.a: models is empty"),
        ("tls:\n  cert: c.pem\n  ca: # ca.pem", "tls.ca: is empty"),
        ("host: ''", "write 0.0.0.0"),
        ("admin_key: off", "leave it out"),
        ("api_keys: none", "leave it out"),
        ("api_keys: k1,k2", "write [a, b] for two"),
        ("tenants: {a: {keys: k1;k2}}", "write [a, b] for two"),
        ("tenants:\n  a:\n    keys: k\n    models: big, small", "write [a, b] for two"),
        ("tenants: {a: {keys: k, tokens_per_minute: 2.000}}", "write 2000, or 2"),
        ("limits: {queue: '10,500'}", "write 10500"),
        ("limits: {queue: on}", "whole number"),
        ("sliders: {transfer_cap_tokens: 50.000}", "write 50000, or 50"),
        ("classes: {chat: {ttft: 1.500ms}}", "write 1500ms, or 1.5ms"),
    ],
)
def test_what_is_empty_or_ambiguous_is_refused_with_what_to_write(load, text, advice):
    assert advice in refusal(load, text)


def test_what_is_plain_still_reads(load, monkeypatch):
    monkeypatch.setenv("KEY", "$ecret")
    odd = ["a,b", "$2b$10$abc", "pa$$word", "50%25", "#1"]
    assert keys(load(f"api_keys: {odd}")) == hashes(*odd)
    assert keys(load("api_keys: {env: KEY}")) == hashes("$ecret")
    assert keys(load("api_keys:\ntenants:", "--api-key k")) == hashes("k")
    assert keys(load("api_keys: k", TAICHI_API_KEY="")) == hashes("k")
    tenant = load("api_keys:\ntenants: {a: {keys: k, models: [], streams: 2.0}}").tenants["a"]
    assert (tenant.models, tenant.streams) == ([], 2)
    chat = load("classes: {chat: {ttft: 1.500s, tpot: 33.333ms}}").slo_classes()["chat"]
    assert (chat.ttft, chat.tpot) == pytest.approx((1.5, 0.033333))
    for url in ("redis://:a%2Fb@c@h/0", "unix:///run/a@b.sock", "redis://h/0?password=a@b"):
        assert load(f"redis: {url}").redis.get_secret_value() == url


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_the_encoding_of_a_config_or_a_key_file_does_not_matter(load, tmp_path, encoding):
    (key := tmp_path / "key").write_text("secret\r\n", encoding)
    assert keys(load(f"# Clé\napi_keys: {{file: {key}}}", encoding=encoding)) == hashes("secret")


def test_a_comment_in_a_file_of_keys_is_no_key(load, tmp_path):
    (file := tmp_path / "keys").write_bytes(b"# revoked\r\n#\r\nk1 # ours\r\nk#2\r\n")
    assert keys(load(TAICHI_API_KEY_FILE=str(file))) == hashes("k1", "k#2")
    file.write_text("# revoked\n")
    assert "TAICHI_API_KEY_FILE=" in refusal(load, TAICHI_API_KEY_FILE=str(file))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve --ttft-slo soon", "--ttft-slo 'soon': must be a time"),
        ("TAICHI_TPOT_SLO=100 serve", "TAICHI_TPOT_SLO='100': must be a time"),
        ("TAICHI_PORT=tcp://127.0.0.1:80 serve", "TAICHI_PORT='tcp://127.0.0.1:80': "),
        ("TAICHI_PORT=tcp://127.0.0.1:80 doctor", "enableServiceLinks"),
        ("TAICHI_SHED=perhaps serve", "TAICHI_SHED='perhaps'"),
        ("TAICHI_CONFIG=/no/such/file serve", "TAICHI_CONFIG='/no/such/file'"),
        ("TAICHI_ADMIN_KEY_FILE=/no/such/file serve", "TAICHI_ADMIN_KEY_FILE='/no/such/file'"),
        ("TAICHI_API_KEY=, serve", "TAICHI_API_KEY: holds no key"),
        ("serve --prefill a:1 --decode ftp://b", "--decode 'ftp://b': must be"),
        ("serve --dns a:1,b:port", "--dns 'b:port'"),
        ("serve --backend http://me:hunter2@a", "--backend: must not hold a password"),
        ("serve --admin-key 'hunter2 x'", "--admin-key: must be printable"),
        ("serve --api-key hunter2,x", "--api-key: has a comma"),
        ("serve --config ''", "--config: is empty"),
        ("serve --redis redis://:hunter2/x@a", "--redis: escape / ? #"),
        ("serve --redis redis://me:123/hunter2@a", "--redis: escape / ? #"),
        ("TAICHI_REDIS=redis://:1#hunter2@a serve", "TAICHI_REDIS: escape / ? #"),
        ("serve --redis redis://a?pasword=hunter2", "--redis: has a part"),
        ("serve --backends-file /no/such/file", "--backends-file '/no/such/file': cannot read"),
        (f"serve --request-log {'x' * 300}", "--request-log 'xxx"),
        ("simulate --requests 2.000", "write 2000, or 2"),
        ("simulate --requests 1,5", "--requests: must be a number"),
    ],
    ids=lambda text: text[:50],
)
def test_an_error_names_the_flag_or_variable_and_no_secret(monkeypatch, capsys, line, expected):
    words = shlex.split(line)
    if "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("=", 1))
    monkeypatch.setenv("TAICHI_BACKEND", "127.0.0.1:1")
    monkeypatch.setattr("gateway.http.server.listen", lambda *_: pytest.fail("it was accepted"))
    monkeypatch.setattr("sys.argv", ["taichi-gateway", *words])
    with pytest.raises(SystemExit, match="2"):
        main()
    said = capsys.readouterr().err
    assert expected in said and "hunter2" not in said and said.count("\n") == 1


@pytest.mark.parametrize("flags", ["", "--no-auth"])
@pytest.mark.parametrize("variable", ["TAICHI_API_KEY", "TAICHI_API_KEY_FILE", "TAICHI_CONFIG"])
@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_a_secret_that_was_never_set_does_not_open_the_gateway(
    run, monkeypatch, command, variable, flags
):
    monkeypatch.setenv(variable, "")
    status, _, said = run(f"{command} --backend 127.0.0.1:1 {flags}")
    assert status == 2 and f"{variable}: is empty" in said


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "127.example.com"])
def test_beyond_loopback_it_needs_a_key_or_to_be_told(run, monkeypatch, host):
    def listen(*_):
        raise UsageError("it would have listened")

    monkeypatch.setattr("gateway.http.server.listen", listen)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    serve = f"serve --backend 127.0.0.1:1 --host {host}"
    status, _, said = run(serve)
    assert status == 2 and "--api-key" in said and "--no-auth" in said
    for more in ("--no-auth", "--api-key k", "--host localhost", "--host ::1"):
        assert "it would have listened" in run(f"{serve} {more}")[2]


@pytest.mark.parametrize(
    ("tenant", "problem"),
    [
        ("classes: [gold]", "classes: must be among"),
        ("classes: [batch], default_class: chat", "default_class: must be one of batch"),
        ("classes: ", "classes is empty"),
        ("classes: []", "classes"),
    ],
)
def test_a_tenants_classes_are_checked(load, tenant, problem):
    assert problem in refusal(load, f"tenants: {{a: {{keys: k, {tenant}}}}}")


def test_doctor_leaves_no_file_behind_for_the_gateway_to_trip_on(run, monkeypatch, tmp_path):
    monkeypatch.setattr("logging.disable", lambda: None)
    monkeypatch.chdir(tmp_path)
    _, printed, _ = run("doctor --admin-key k --batch-store batches --request-log log")
    assert "there are none" in printed and not list(tmp_path.iterdir())
