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
deadline, unknown, is_draining = time.monotonic() + PATIENCE, 0, False

# The pod has left DNS too, which drains it as well. A replica forgets it only once no replica
# has a stream on it, but a new replica may never have known it, so several are asked.
while time.monotonic() < deadline and unknown < 5:
    # A POST with a wait has answers that cannot be cut made again elsewhere, so that comes last.
    is_last = time.monotonic() > deadline - 20
    method = "GET" if is_draining and not is_last else "POST"
    query = "?wait=10s" if is_draining or is_last else ""
    try:
        with urlopen(Request(url + query, method=method, headers=headers), timeout=20) as reply:
            report = json.load(reply)
        if report["empty"] and report["draining"]:
            break
        is_draining, unknown = report["draining"], 0
    except OSError as error:
        unknown += isinstance(error, HTTPError) and error.code == 404
        time.sleep(1)
