"""Run the gateway.

examples:
  taichi-gateway serve --prefill http://gpu1:8000 --decode http://gpu2:8000
  taichi-gateway serve --backend gpu1:8000 --backend gpu2:8000 --ttft-slo 2s --tpot-slo 60ms
  taichi-gateway serve --config config/gateway.yaml

Each flag can be an environment variable instead: --ttft-slo is TAICHI_TTFT_SLO. Separate the
values of a repeatable flag with commas. Flags beat the environment, which beats the file.
A secret can be in a file: TAICHI_ADMIN_KEY_FILE=/run/secrets/admin. SIGHUP reloads.
"""

import argparse
import os
import signal
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import Settings

_ROLES = {"prefill": "prefill", "decode": "decode", "backend": None}
_SECRETS = ("api_key", "backend_key", "admin_key", "redis")
_PLAIN = "host port workers policy shed redis backend_key admin_key tokenizer request_log".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="YAML settings, with version: 1")
    add("--prefill", metavar="URL", action="append", help="a backend that starts prefill-heavy")
    add("--decode", metavar="URL", action="append", help="a backend that starts decode-heavy")
    add("--backend", metavar="URL", action="append", help="a backend whose role we choose")
    add("--dns", metavar="URL", action="append", help="every address of its host is a backend")
    add("--backends-file", metavar="FILE", help="a list of backends, which is watched")
    add("--host", help="default 127.0.0.1")
    add("--port", help="default 8080")
    add("--workers", metavar="N", help="run this many replicas on the one port; default 1")
    add("--policy", help="taichi (default), taichi-paper, aggregated or disaggregated")
    add("--ttft-slo", metavar="TIME", help="of the default class, chat; default 1s")
    add("--tpot-slo", metavar="TIME", help="of the default class, chat; default 100ms")
    add("--shed", action="store_const", const=True, help="in overload, refuse what would be late")
    add("--redis", metavar="URL", help="share the fleet with other replicas through Redis")
    add("--api-key", metavar="KEY", action="append", help="require this key from clients")
    add("--backend-key", metavar="KEY", help="the key that backends require")
    add("--admin-key", metavar="KEY", help="turn on /admin, behind this key")
    add("--tokenizer", metavar="NAME", help="a folder or Hub name; auto (default); or none")
    add("--request-log", metavar="FILE", help="append a JSON line for each request")


def settings_from(arguments: argparse.Namespace, environment: Mapping[str, str]) -> "Settings":
    from gateway.config import load_settings

    def variable(name: str) -> str:
        given = environment.get(f"TAICHI_{name.upper()}", "").strip()
        path = environment.get(f"TAICHI_{name.upper()}_FILE") if name in _SECRETS else None
        return given or (_read_secret(Path(path)) if path else "")

    def value(name: str) -> Any:
        flag = getattr(arguments, name)
        return flag if flag is not None else variable(name) or None

    def values(name: str, from_flags: bool) -> list[str]:
        given = (getattr(arguments, name) or []) if from_flags else [variable(name)]
        return [part for each in given for part in each.replace(",", " ").split()]

    overrides = {name: value(name) for name in _PLAIN if value(name) is not None}
    # The fleet comes whole from one place: a flag must not add to the environment's backends.
    flagged = any(getattr(arguments, name) for name in _ROLES)
    backends = [
        {"url": url, "role": _ROLES[name]} for name in _ROLES for url in values(name, flagged)
    ]
    if backends:
        overrides["backends"] = backends
    discovery = {"dns": values("dns", bool(arguments.dns)), "file": value("backends_file")}
    if discovery := {name: given for name, given in discovery.items() if given}:
        overrides["discovery"] = discovery
    if keys := arguments.api_key or values("api_key", from_flags=False):
        overrides["api_keys"] = keys
    if slos := {name: v for name in ("ttft", "tpot") if (v := value(f"{name}_slo")) is not None}:
        overrides["classes"] = {"chat": slos}
    settings = load_settings(config_file(arguments, environment), overrides)
    if not (
        settings.backends or settings.admin_key or settings.discovery.file or settings.discovery.dns
    ):
        raise UsageError("backends: there are none; give --backend, --prefill or --decode a URL")
    return settings


def config_file(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Path | None:
    name = arguments.config or environment.get("TAICHI_CONFIG", "").strip()
    return Path(name) if name else None


def _read_secret(path: Path) -> str:
    from gateway.config.files import read_text

    # An empty file must not quietly mean that no key is needed.
    if not (secret := read_text(path).strip()):
        raise UsageError(f"{path} is empty")
    return secret


def run(arguments: argparse.Namespace) -> None:
    from gateway.api import server
    from gateway.app import workers
    from gateway.app.preflight import preflight
    from gateway.app.serving import announce, serve

    load, file = partial(settings_from, arguments, os.environ), config_file(arguments, os.environ)
    settings = load()
    # Until it can reload, it must not die of being asked to.
    signal.signal(signal.SIGHUP, lambda *_: None)
    if worker := workers.as_worker(settings):
        return server.run(serve(settings, worker, load, file))
    preflight(settings)
    listener = server.listen(settings.host, settings.port)
    announce(settings, listener)
    if settings.workers == 1:
        return server.run(serve(settings, listener, load, file))
    # Listening alone first has shown that the port is free, which a shared listener would not.
    with listener:
        port = listener.getsockname()[1]
    server.run(workers.Supervisor(settings.workers, settings.host, port, sys.argv[1:]).run())
