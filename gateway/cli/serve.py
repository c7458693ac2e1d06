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
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import Settings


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
    add("--policy", help="taichi (default), taichi-paper, aggregated, cache-aware or disaggregated")
    add("--ttft-slo", metavar="TIME", help="of the default class, chat; default auto")
    add("--tpot-slo", metavar="TIME", help="of the default class, chat; default auto")
    add("--shed", action="store_const", const=True, help="in overload, refuse what would be late")
    add("--redis", metavar="URL", help="share the fleet with other replicas through Redis")
    add("--api-key", metavar="KEY", action="append", help="require this key from clients")
    add("--no-auth", action="store_const", const=True, help="need no key, even beyond loopback")
    add("--backend-key", metavar="KEY", help="the key that backends require")
    add("--admin-key", metavar="KEY", help="turn on /admin, behind this key")
    add("--metrics-key", metavar="KEY", help="lets /metrics show the names of tenants and keys")
    add("--tokenizer", metavar="NAME", help="a folder or Hub name; auto (default); or none")
    add("--batch-store", metavar="FOLDER", help="turn on the Batch API; or s3://BUCKET/PREFIX")
    add("--request-log", metavar="FILE", help="append a JSON line for each request")


def settings_from(
    arguments: argparse.Namespace,
    environment: Mapping[str, str],
    check: "Callable[[Settings], None]" = lambda _: None,
) -> "Settings":
    """An error, from `check` too, names the flag or the variable that caused it."""
    from gateway.cli.overrides import Overrides
    from gateway.config import load_settings
    from gateway.config.values import SettingError

    overrides = Overrides(arguments, environment)
    try:
        settings = load_settings(overrides.config_file, overrides.values)
        check(settings)
    except SettingError as error:
        raise overrides.named(error) from None
    if not settings.needs_client_key:
        overrides.require_no_lost_keys()
    if not (
        settings.backends or settings.admin_key or settings.discovery.file or settings.discovery.dns
    ):
        raise UsageError("backends: there are none; give --backend, --prefill or --decode a URL")
    return settings


def run(arguments: argparse.Namespace) -> None:
    from gateway.app import workers
    from gateway.app.preflight import preflight
    from gateway.app.serving import announce, serve
    from gateway.app.watching import Watcher
    from gateway.http import server

    # Until it can reload, it must not die of being asked to.
    signal.signal(signal.SIGHUP, lambda *_: None)
    if workers.is_worker():
        return server.run(serve(workers.Worker()))
    watcher = Watcher(partial(settings_from, arguments, os.environ, preflight))
    settings = watcher.settings
    if settings.is_open_to_anyone and not settings.no_auth:
        raise UsageError(
            f"host: {settings.host:.100} is not loopback, and no key is set; "
            "give --api-key, or --no-auth to serve anyone who can connect"
        )
    listener = server.listen(settings.host, settings.port)
    announce(settings, listener)
    if settings.workers == 1:
        return server.run(serve(watcher, listener))
    # Listening alone first has shown that the port is free, which a shared listener would not.
    with listener:
        port = listener.getsockname()[1]
    server.run(workers.Supervisor(watcher, port, sys.argv[1:]).run())
