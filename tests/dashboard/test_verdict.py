from collections import Counter

import pytest

from gateway.dashboard.entries import Result
from gateway.dashboard.minute import Miss
from gateway.dashboard.verdict import verdict
from gateway.scheduling.snapshot import Unmeetable

BACKEND = {"up": True, "draining": False, "prefills": 1, "decodes": 9, "kv_usage": 0.5}
BACKEND |= {"sequences": 10, "max_sequences": 256, "foreign_requests": 0}
MISS = Miss("chat", "red", Result.MISSED)
HOGGED = {"fleets": [{"backends_needed": 1, "tenants_over_share": ["red"]}]}


def said(misses, backend=(), state=()):
    """Of ten requests in the class chat."""
    usual = {"policy": "taichi", "queue": 0, "late": 0, "backends": [BACKEND | dict(backend)]}
    usual["fleets"] = [{"backends_needed": 1, "tenants_over_share": []}]
    usual["attainment"] = {"chat": {"met": 10 - len(misses), "requests": 10}}
    return verdict(usual | dict(state), Counter(chat=10), Counter(misses))


@pytest.mark.parametrize(
    ("miss", "backend", "state", "words"),
    [
        ({}, {"up": False}, {}, "No backend"),
        ({"result": Result.FAILED}, {}, {}, "Failures"),
        ({"cause": "backend_fault"}, {}, {}, "Failures"),
        ({"unmeetable": Unmeetable("chat", "tpot", 0.01, 0.02)}, {}, {}, "The SLO itself"),
        ({}, {}, HOGGED, "Fair shares"),
        ({"cause": "long_prompt", "began_late": True}, {}, {}, "Long prompts"),
        ({"cause": "slow_reader"}, {}, {}, "Slow clients"),
        ({"cause": "intake", "began_late": True}, {}, {}, "Intake"),
        ({"result": Result.REFUSED}, {}, {}, "Capacity"),
        ({"cause": "cold_cache", "began_late": True}, {"kv_usage": 0.94}, {}, "Cold caches"),
        ({"cause": "warm_contexts"}, {}, {}, "KV memory"),
        ({"cause": "move"}, {}, {}, "Moves"),
        ({}, {"kv_usage": 0.94}, {}, "KV memory"),
        ({}, {"max_sequences": 10}, {}, "Slots"),
        ({}, {"foreign_requests": 50}, {}, "Other traffic"),
        ({"began_late": True}, {}, {}, "Prefill"),
        ({}, {}, {}, "Decode"),
    ],
)
def test_it_names_the_limit(miss, backend, state, words):
    assert said([MISS._replace(**miss)] * 2, backend, state).startswith(words)


def test_one_miss_in_ten_is_no_limit():
    assert said([MISS]).startswith("Nothing")


def test_a_late_queue_is_overload_before_any_of_it_has_ended():
    assert said([], state={"late": 2}).startswith("Overload")


def test_the_misses_of_a_class_that_does_well_are_not_blamed():
    attainment = {"chat": {"met": 8, "requests": 10}, "code": {"met": 995, "requests": 1000}}
    others = [Miss("code", "red", Result.FAILED)] * 5
    words = said([MISS] * 2 + others, state={"attainment": attainment})
    assert words.startswith("Decode") and words.endswith("Under 90% in SLO: chat.")
