"""What one replica remembers, and for how long."""

import tracemalloc

from gateway.dashboard import archive, minute
from gateway.dashboard.departures import Departures
from gateway.dashboard.entries import Result, pack
from gateway.dashboard.search import Query, search
from gateway.relay.services import Seam
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import Phase


def record(number=1, **fields):
    usual = {"timestamp": number, "request_id": f"{number:032x}", "route": "/", "tenant": "red"}
    usual |= {"model": "m", "slo_class": "chat", "duration_ms": 500, "status": 200}
    return RequestRecord(**usual | {"outcome": "met"} | fields)


def test_a_flood_stays_within_its_bytes_and_pushes_out_no_miss(monkeypatch):
    room = 200_000
    monkeypatch.setattr(archive, "BYTES_KEPT", dict.fromkeys(archive.BYTES_KEPT, room))
    kept, phases = archive.Archive(), [Phase("queue", 0, 1, {"reason": "least_slack"})] * 5
    kept.add(pack(0, record(0, outcome="missed"), phases))
    began = kept.complete_since[Result.MISSED]
    tracemalloc.start()
    for number in range(1, 600):
        user = f"{number}" + "🙂" * 100 * (number % 2)
        kept.add(pack(number, record(number, user=user, session=f"{number:016x}"), phases))
        kept.add(pack(number, record(number, status=429, outcome="failed"), []))
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert room < used < 2 * room
    assert kept.entries()[0].result == "missed" and kept.complete_since[Result.MISSED] == began
    oldest = min(entry.arrived for entry in kept.entries() if entry.result == "met")
    assert 1 < kept.complete_since[Result.MET] == oldest - 0.5


async def test_pages_leave_none_out_though_many_arrived_together():
    entries = [pack(n, record(n, timestamp=n // 30), []) for n in range(1, 620)]
    query, seen = Query(since=0.6), []
    while rows := (await search(entries, query, max)).rows:
        seen += [row["number"] for row in rows]
        query.before, query.before_number = rows[-1]["timestamp"], rows[-1]["number"]
    assert seen == list(range(619, 29, -1))


async def test_a_short_name_does_not_match_the_start_of_a_random_id():
    entries = [pack(1, record(request_id="ada0" * 8), []), pack(2, record(user="Ada"), [])]
    assert [row["user"] for row in (await search(entries, Query("ada"), max)).rows] == ["Ada"]


def test_every_figure_covers_the_same_minute(monkeypatch):
    now, last = 1000.0, minute.LastMinute()
    monkeypatch.setattr(minute, "monotonic", lambda: now)
    for now in (1000.0, 1030.0):  # noqa: B007
        for _ in range(500):
            last.add(record(outcome="missed", ttft_ms=5.0), Result.MISSED)
            last.moved(Seam(0, "r", "drain", "a", "b", 1))
    for now, count in (1059.0, 1000), (1061.0, 500), (1091.0, 0):  # noqa: B007
        summary = last.summary()
        assert [n for kind, _, n in summary.counts if kind == "moves"] == [count] * bool(count)
        assert bool(summary.counts) == bool(count)
        assert sum(n for _, n in summary.endings) == count and bool(summary.moves) == bool(count)
        assert len(summary.points) == min(count, minute.MOST_POINTS)


async def test_an_exact_match_that_is_seen_late_still_puts_the_others_aside():
    entries = [pack(n, record(n, user="ada" if n == 700 else "adam"), []) for n in range(1, 1200)]
    found = await search(entries, Query("ada"), max)
    assert (found.results, found.from_here, found.matches) == ({"met": 1}, 1, 1199)


def test_a_replica_that_was_only_cut_off_has_lost_nothing():
    departures, others = Departures(), set()
    departures.others = lambda: others
    for others in {"cut off", "stopped"}, set(), {"cut off"}:  # noqa: B007
        departures.look()
    assert list(departures.times) == ["stopped"]
