"""Names a conversation that its client does not, so that its next turn can be told as such."""

from hashlib import sha256

from gateway.apis.body import Body
from gateway.prompts.text import turn_text


def conversation_ids(body: Body, scope: str) -> tuple[bytes, bytes | None]:
    """That of its turns; and that of the turns before its last answer, if it has an answer.

    System messages are left out, since a client may write the time in them.
    """
    turns, _ = body.api.prompt(body)
    chain, earlier, is_in_answer = sha256(scope.encode()), None, False
    for turn in turns if isinstance(turns, list) else [{"role": "user", "content": turns}]:
        if not isinstance(turn, dict) or turn.get("role") in ("system", "developer"):
            continue
        kind = str(turn.get("type"))
        is_answer = turn.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")
        if is_answer and not is_in_answer:
            earlier = chain.digest()
        is_in_answer, text = is_answer, turn_text(turn)
        chain.update(b"%d %b" % (len(text), text))
    return chain.digest(), earlier
