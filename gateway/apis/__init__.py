"""One place for each API: its fields, how it becomes a chat, its events and its errors.

To add one, subclass `base.Api` and `form.Form`, and list it in `SCHEDULED`.
"""

from gateway.apis.base import Api
from gateway.apis.chat import CHAT
from gateway.apis.completions import COMPLETIONS
from gateway.apis.embeddings import EMBEDDINGS
from gateway.apis.form import Form
from gateway.apis.messages.api import MESSAGES
from gateway.apis.responses.api import RESPONSES

__all__ = [
    "CHAT",
    "COMPLETIONS",
    "EMBEDDINGS",
    "MESSAGES",
    "RESPONSES",
    "SCHEDULED",
    "Api",
    "form_of",
]

SCHEDULED = {api.path: api for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES, EMBEDDINGS)}


def form_of(path: str) -> Form:
    """A route under an API's path, such as /v1/messages/count_tokens, has that API's errors."""
    api = SCHEDULED.get(path) or SCHEDULED.get("/".join(path.split("/", 3)[:3]))
    return api.form() if api else Form()
