"""Check a fleet and its configuration. It takes the flags of `serve`.

examples:
  taichi-gateway doctor --prefill http://gpu1:8000 --decode http://gpu2:8000
  taichi-gateway doctor --config gateway.yaml --through https://llm.example.com --json

It sends each backend a few requests, one of up to 32,768 tokens, and times them, so it is most
exact on an idle fleet. It exits 0 if no check failed, 1 if one did, and 2 on a wrong call.
"""

import argparse
import os
import sys

from gateway.cli import serve, values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    add = parser.add_argument
    add("--through", type=values.url, metavar="URL", help="check this way in for buffering")
    add("--client-key", metavar="KEY", help="for --through; default the first --api-key")
    add("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> None:
    import asyncio
    import logging

    import msgspec

    from gateway.app.preflight import preflight
    from gateway.cli.overrides import Overrides
    from gateway.config.batches import BatchSettings
    from gateway.doctor.examine import examine
    from gateway.doctor.findings import Finding, as_text

    # Trying these would create them, perhaps on another host or as another user than the gateway.
    untried = {"request_log": None, "batches": BatchSettings()}
    settings = serve.settings_from(
        arguments, os.environ, lambda read: preflight(read.model_copy(update=untried))
    )
    logging.disable()  # Its findings say it all.
    keys = Overrides(arguments, os.environ).values.get("api_keys", ())
    key = arguments.client_key or os.environ.get("TAICHI_CLIENT_KEY") or next(iter(keys), None)
    findings: list[Finding] = []

    async def report() -> None:
        async for found in examine(settings, arguments.through, key and values.key(key)):
            findings.extend(found)
            if found and not arguments.json:
                print(as_text(found), flush=True)

    asyncio.run(report())
    failed = sum(finding.status == "failed" for finding in findings)
    if arguments.json:
        print(msgspec.json.encode({"version": 1, "ok": not failed, "findings": findings}).decode())
    else:
        print(f"\n{failed} of {len(findings)} checks failed." if failed else "\nNo check failed.")
    sys.exit(bool(failed))
