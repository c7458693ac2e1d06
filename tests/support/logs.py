"""Reads a running gateway's request log."""

import json
import time

from tests.support.stack import eventually


async def logged(path, count):
    """Its requests' lines, once there are that many."""

    def read():
        whole = path.read_text().split("\n")[:-1]
        return [line for line in map(json.loads, whole) if "action" not in line]

    # A thread writes them, which takes real time even where the loop's clock is virtual.
    await eventually(lambda: len(read()) >= count or time.sleep(0.005))
    return read()


def turns(count, topic="rain", words=1500):
    """A conversation's messages, after that many turns."""
    messages = [{"role": "system", "content": f"You know about {topic}. " * 50}]
    for turn in range(count):
        messages += [{"role": "assistant", "content": "Yes."}] if turn else []
        messages.append({"role": "user", "content": f"{topic} {turn} " * words})
    return {"model": "emulated", "messages": messages, "max_tokens": 2}
