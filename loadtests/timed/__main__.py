"""Installs timed vLLM if need be, and runs a fleet of it on loopback until it is interrupted.

Flags that are not listed here go to `vllm serve`.
"""

import argparse
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace

from gateway.errors import UsageError
from gateway.lab.hardware.store import load_profile
from gateway.lab.reports import table
from loadtests.live.dilation import factor
from loadtests.rig import Rig
from loadtests.timed.fleet import Timed
from loadtests.timed.install import install
from loadtests.timed.lag import read_lag


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--install", action="store_true", help="only install it")
    add("--servers", type=int, default=2, help="each takes 1 GB")
    add("--profile", default="rtxpro6000-qwen3-32b-tp2", help="a built-in one, or a file")
    add("--measurements", metavar="DIR", help="has kernel timings under the profile's name")
    add("--dilation", type=factor, default=1.0, help="steps take this many times as long")
    add("--chunk-size", type=int, default=Timed.chunk_size)
    add("--block-size", type=int, default=Timed.block_size)
    add("--draft-tokens", type=int, help="for speculative decoding")
    add("--draft-acceptance", type=float, default=0.7, help="with --draft-tokens")
    add("--offload", type=int, default=0, metavar="TOKENS", help="of each server's CPU tier")
    add("--no-connector", dest="connector", action="store_false")
    flags, for_vllm = parser.parse_known_args(arguments)
    # So that the servers are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if flags.install:
            install()
            return 0
        return _serve(_fleet(flags, for_vllm))
    except UsageError as error:
        parser.error(str(error))


def _fleet(flags, for_vllm):
    profile = load_profile(flags.profile)
    if drafts := flags.draft_tokens:
        profile = replace(profile, draft_tokens=drafts, draft_acceptance=flags.draft_acceptance)
    same = ("chunk_size", "block_size", "dilation", "offload", "connector", "measurements")
    given = {name: getattr(flags, name) for name in same}
    return Timed(flags.servers, profile, flags=tuple(for_vllm), **given)


def _serve(fleet):
    with Rig() as rig:
        for url in fleet.start_on(rig):
            print(f"{url}  logs to {rig.folders[url]}", flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(60)
        lag = read_lag(rig.folders.values())
    print(table([[label, f"{figure:g}"] for label, figure in lag.figures().items()]))
    if lag.void:
        print(f"This run is VOID: {lag.void}.")
    return 1 if lag.void else 0


if __name__ == "__main__":
    sys.exit(main())
