"""A vLLM pod's preStop hook: has the gateways move its streams away, and waits until they have."""

import json
import os
import time
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PATIENCE = 270

host = os.environ["POD_IP"]
name = f"[{host}]" if ":" in host else host
url = f"{os.environ['GATEWAY_URL']}/admin/backends/{name}:{os.environ['VLLM_HTTP_PORT']}/drain"
headers = {"authorization": f"Bearer {os.environ['TAICHI_ADMIN_KEY'].strip()}"}
deadline, unknown = time.monotonic() + PATIENCE, 0

# The pod has left DNS too, which drains it as well. A replica forgets it only once no replica
# has a stream on it, but a new replica may never have known it, so several are asked.
while time.monotonic() < deadline and unknown < 5:
    try:
        with urlopen(
            Request(f"{url}?wait=10s", method="POST", headers=headers), timeout=20
        ) as reply:
            if json.load(reply)["empty"]:
                break
        unknown = 0
    except OSError as error:
        unknown += isinstance(error, HTTPError) and error.code == 404
        time.sleep(1)
