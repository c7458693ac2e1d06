"""Tries what settings name, so that a mistake is one clear error before anything changes."""

import os
from contextlib import suppress
from errno import ENOSPC
from functools import cache
from pathlib import Path
from stat import S_ISFIFO

from gateway.app.gateway import open_store
from gateway.backends import discovery
from gateway.batches.objects import Folder, open_objects
from gateway.config import Settings
from gateway.config.reading import noting_files
from gateway.config.tls import client_context, server_context
from gateway.config.values import SettingError
from gateway.errors import UsageError
from gateway.telemetry.request_log import LogFile
from gateway.telemetry.spans import otlp_protocol


def preflight(settings: Settings) -> None:
    server_context(settings.tls)
    if settings.backend_tls.cert or settings.backend_tls.ca:
        client_context.__wrapped__(settings.backend_tls)
    if settings.discovery.file:
        try:
            # Discovery watches this file itself, so a change to it is no cause to reload.
            with noting_files({}):
                discovery.from_file(settings.discovery.file)
        except UsageError as error:
            raise SettingError("discovery.file", str(error)) from None
    # Closing a pipe would end its reader.
    if settings.request_log and not _is_pipe(settings.request_log):
        LogFile(settings.request_log).close()
    open_store(settings)
    otlp_protocol()
    if settings.batches.store:
        _require_writable(settings.batches.store)


@cache
def _require_writable(store: str) -> None:
    """Cached, so that a later failure of the store stops no reload. A full disk stops no start."""
    if not isinstance(folder := open_objects(store), Folder):
        return
    try:
        folder.prepare()
    except OSError as error:
        if error.errno != ENOSPC:
            raise SettingError("batches.store", f"cannot be used: {error.strerror}") from None
    else:
        if not os.access(folder.root, os.W_OK):
            raise SettingError("batches.store", "cannot be written to")


def _is_pipe(path: Path) -> bool:
    with suppress(OSError):
        return S_ISFIFO(os.stat(path).st_mode)
    return False
