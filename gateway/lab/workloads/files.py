"""Tells from its content what a `--trace` holds: sessions, or single requests."""

from pathlib import Path

from gateway.errors import UsageError
from gateway.lab.workloads.arrivals import Clock
from gateway.lab.workloads.base import Recorded, Workload
from gateway.lab.workloads.request_logs import Logged
from gateway.lab.workloads.session_files import holds_sessions, read_sessions
from gateway.lab.workloads.sessions import SessionWorkload
from gateway.lab.workloads.tables import read_text
from gateway.lab.workloads.traces import read_trace


def read_workload(path: Path, real_times: bool = True, clock: Clock | None = None) -> Workload:
    name = path.resolve().name if path.is_dir() else path.name
    # A pipe can be read only once.
    text = None if path.is_dir() else read_text(path)
    if text is None or holds_sessions(text):
        if clock and (clock.column or clock.unit):
            raise UsageError(f"--time-column and --time-unit are not for sessions, such as {name}")
        return SessionWorkload(name, read_sessions(path, text))
    rows = read_trace(path, text, clock)
    return (Logged if any(row.session for row in rows) else Recorded)(name, rows, real_times)
