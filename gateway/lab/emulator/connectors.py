"""Each connector's `kv_transfer_params`, to and from the NIXL pull form that the core works in."""

from urllib.parse import urlsplit

from gateway.backends.legs import Json

# `nixl` stands for `kv_both` and `kv_consumer`, which act alike.
CONNECTORS = ("nixl", "nixl-push", "nixl-producer", "mooncake-producer", "mooncake-consumer")
# These connectors take no count from the exporter: the importer asks for all of its own prompt.
_WHOLE_PROMPT = 2**31


def to_core(connector: str, params: Json, request_id: str) -> Json:
    """Adds `lease_name`, under which an export is to be kept, and `wrong_direction`."""
    if connector == "nixl-push":
        # vLLM 0.35 pairs the legs by request id, and 0.36 by `transfer_id`. This asks for both.
        if not params.get("transfer_id"):
            return params | {"do_remote_decode": False, "do_remote_prefill": False}
        both = f"{request_id}/{params['transfer_id']}"
        names = {"lease_name": both, "remote_request_id": both}
        return params | names | {"remote_num_tokens": _WHOLE_PROMPT}
    if not connector.startswith("mooncake"):
        return params
    refused = "do_remote_prefill" if connector == "mooncake-producer" else "do_remote_decode"
    peer, name = urlsplit(str(params.get("remote_bootstrap_addr", ""))), params.get("transfer_id")
    return params | {
        **{"lease_name": name, "remote_request_id": name, "remote_num_tokens": _WHOLE_PROMPT},
        **{"remote_host": peer.hostname, "remote_port": peer.port},
        "wrong_direction": bool(params.get(refused)),
    }


def is_producer(connector: str | None) -> bool:
    return (connector or "").endswith("-producer")


def keeps_kv(connector: str, finish_reason: str) -> bool:
    return finish_reason == "length" or not connector.startswith("mooncake")


def to_client(connector: str, lease: Json) -> Json | None:
    if connector.startswith("mooncake"):
        return None
    return lease | {"transfer_mode": "push"} if connector == "nixl-push" else lease
