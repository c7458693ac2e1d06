from collections import Counter

import pytest

from gateway.dashboard.entries import Result
from gateway.dashboard.minute import Ending
from gateway.dashboard.verdict import MOST_LINES, Model, verdict

BACKEND = {"up": True, "draining": False, "prefills": 1, "decodes": 9, "kv_usage": 0.5}
BACKEND |= {"sequences": 10, "max_sequences": 256, "foreign_requests": 0}
FLEET = {"backends_needed": 1, "backends_usable": 1, "tenants_over_share": []}
MET, MISS = Ending("m", "chat", Result.MET), Ending("m", "chat", Result.MISSED, "red")


def model(misses, backend=(), **more):
    """With ten requests in the class chat."""
    endings = Counter(misses + [MET] * (10 - len(misses)))
    return Model([BACKEND | dict(backend)], [FLEET], endings, **more)


def said(judged):
    return verdict({"m": judged}, "taichi")


@pytest.mark.parametrize(
    ("miss", "backend", "words"),
    [
        ({}, {"up": False}, "No backend"),
        ({"result": Result.FAILED, "cause": "backend_fault"}, {}, "Failures"),
        ({"result": Result.REFUSED, "cause": "gateway"}, {}, "The gateway itself"),
        ({"cause": "long_prompt", "began_late": True}, {}, "Long prompts"),
        ({"cause": "slow_reader"}, {}, "Slow clients"),
        ({"cause": "intake", "began_late": True}, {}, "Intake"),
        ({"result": Result.REFUSED}, {}, "Capacity"),
        ({"cause": "cold_cache", "began_late": True}, {"kv_usage": 0.94}, "Cold caches"),
        ({"cause": "warm_contexts"}, {}, "KV memory"),
        ({"cause": "move"}, {}, "Moves"),
        ({}, {"kv_usage": 0.94}, "KV memory"),
        ({}, {"max_sequences": 10}, "Slots"),
        ({"cause": "room", "began_late": True}, {}, "Room"),
        ({}, {"foreign_requests": 50}, "Other traffic"),
        ({"began_late": True}, {}, "Prefill"),
        ({}, {}, "Decode"),
    ],
)
def test_it_names_the_limit(miss, backend, words):
    assert said(model([MISS._replace(**miss)] * 2, backend)).startswith(words)


def test_one_miss_in_ten_is_no_limit():
    assert said(model([MISS])).startswith("Nothing")


def test_a_late_queue_is_overload_before_any_of_it_has_ended():
    assert said(model([], late=2)).startswith("Overload")


def test_a_fleet_that_is_too_small_is_not_called_well_while_requests_wait_too_long():
    judged = model([])
    judged.fleets = [FLEET | {"backends_needed": 2}]
    assert said(judged).startswith("Nothing yet")
    judged.late = 1
    assert said(judged).startswith("Overload")


def test_the_misses_of_a_class_that_does_well_are_not_blamed():
    judged = model([MISS] * 2)
    judged.endings[Ending("m", "code", Result.FAILED, cause="backend_fault")] = 5
    judged.endings[Ending("m", "code", Result.MET)] = 995
    assert said(judged).startswith("Decode") and said(judged).endswith("Under 90% in SLO: chat.")


def test_of_many_models_the_worst_are_shown():
    models = {f"m{number}": model([]) for number in range(20)} | {"z": model([MISS] * 2)}
    first, *_, last = lines = verdict(models, "taichi").split("\n")
    assert first.startswith("z — Decode") and len(lines) == MOST_LINES + 1
    assert last == "Other models: 15, of which none in trouble."
