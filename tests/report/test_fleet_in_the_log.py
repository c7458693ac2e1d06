"""What the gateway logs of its fleet, and that a report reads what it writes."""

import pytest

from gateway.lab.log_report.lines import FullLine, Parser
from gateway.lab.log_report.report import make_report
from gateway.live import fleet
from tests.support.logs import logged
from tests.support.stack import chat


@pytest.mark.virtual_time
async def test_one_line_every_few_seconds_has_the_backends_in_service(stack, tmp_path, monkeypatch):
    log = tmp_path / "requests.jsonl"
    await stack.fleet(3, "taichi", request_log=log)
    with monkeypatch.context() as patch:
        patch.setattr(fleet, "_SECONDS_BETWEEN_RECORDS", 0)
        await stack.ask(chat(max_tokens=3))
    name, server = next(iter(stack.gateway.cluster.servers.items()))
    await stack.admin("POST", f"/backends/{name}/drain")
    for _ in range(2):
        await stack.ask(chat(max_tokens=3))
    await logged(log, 3)

    (first, second, third), left_out = Parser(FullLine).parse(log.read_text().splitlines())
    assert (first.fleet.backends, second.fleet.backends, third.fleet) == (3, 2, None)
    assert (first.fleet.kv_tokens, first.fleet.transfers) == (server.spec.kv_tokens, True)
    assert left_out == {"admin": 1}
    total = make_report([log])[0]["total"]
    assert (total["requests"], total["tokens"]["output"], total["guarded"]) == (3, 9, 1.0)


@pytest.mark.virtual_time
async def test_what_a_plain_policy_routes_is_not_reported_as_guarded(stack, tmp_path):
    await stack.fleet(1, request_log=(log := tmp_path / "requests.log"), policy="aggregated")
    await stack.ask(chat(max_tokens=3))
    await logged(log, 1)
    assert make_report([log])[0]["total"]["guarded"] == 0
