"""Sends a leg whose reply is awaited whole."""

import httpx

from gateway.backends.faults import Fault
from gateway.backends.legs import Asking, Leg, Reply, Result
from gateway.http.client import SEND_ONCE, NoResources

_FAULTS: dict[type[httpx.HTTPError], Fault] = {
    NoResources: Fault.NO_RESOURCES,
    httpx.ConnectError: Fault.UNREACHABLE,
    httpx.ReadTimeout: Fault.TIMEOUT,
}


async def call(client: httpx.AsyncClient, leg: Leg) -> Reply:
    try:
        response = await client.request(
            leg.method,
            leg.path,
            content=leg.body,
            headers=leg.headers,
            timeout=leg.seconds or client.timeout,
            extensions={SEND_ONCE: leg.claims_lease},
        )
    except httpx.HTTPError as error:
        return Reply(fault=_FAULTS.get(type(error), Fault.LOST))
    return Reply(response.status_code, response.content)


async def call_each(client: httpx.AsyncClient, asking: Asking[Result]) -> Result:
    """For steps that belong to no request's life cycle."""
    try:
        leg = next(asking)
        while True:
            leg = asking.send(await call(client, leg))
    except StopIteration as end:
        result: Result = end.value
        return result
