"""Rewrites the ids under which a backend keeps things, so that no two tenants can give the same.

vLLM's media cache ignores the cache salt: it answers about the first image that had that `uuid`.
"""

import json
import re
from hashlib import sha256
from typing import Any

from gateway.apis.body import Body
from gateway.apis.fields import require_few_parts
from gateway.errors import bad_request
from gateway.prompts.text import media_kind

# A name can be written with escapes, so any escaped letter is a reason to look closer.
_MAY_NAME_MEDIA = re.compile(rb'uuid"|content_hash"|\\u00[5-7]').search
# Where parts are. A tool's arguments are the model's own data, whatever their fields are called.
_HOLD_PARTS = ("content", "output")
_NOT_PROMPTS = ("tools", "metadata", "chat_template_kwargs")


def scope_ids(body: Body, tenant: str) -> None:
    if session := body.get("session_id"):
        body.set("session_id", _scoped(tenant, session))
    # SGLang goes on from the KV of the session that this names.
    if isinstance(params := body.get("session_params"), dict):
        body.set("session_params", params | {"id": _scoped(tenant, params.get("id"))})
    for name, raw in list(body.fields.items()):
        if name not in _NOT_PROMPTS and _MAY_NAME_MEDIA(raw):
            require_few_parts(raw)
            try:
                # Python's own parser gives back every string and number as it came.
                if _scope_media(value := json.loads(bytes(raw)), tenant):
                    body.set(name, value)
            except (ValueError, RecursionError):
                raise bad_request(f"{name:.60} cannot be read as JSON.", name[:60]) from None


def _scope_media(value: Any, tenant: str) -> bool:
    """Returns whether it changed anything."""
    if isinstance(value, list):
        return sum(_scope_media(each, tenant) for each in value) > 0
    if not isinstance(value, dict):
        return False
    changed = _scope_media([value.get(name) for name in _HOLD_PARTS], tenant)
    if media_kind(value):
        if value.get("uuid") is not None:
            value["uuid"], changed = _scoped(tenant, value["uuid"]), True
        # SGLang can be set to trust this. Without it, it hashes the image itself.
        if isinstance(image := value.get("image_url"), dict) and image.pop("content_hash", None):
            changed = True
    return changed


def _scoped(tenant: str, given: Any) -> str:
    return sha256(ascii((tenant, given)).encode()).hexdigest()
