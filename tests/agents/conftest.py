"""Opt-in tests of real coding agents, against emulated backends. See docs/architecture.md."""

import asyncio
import json
import os
import signal
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest

from tests.agents.programs import CONTENT, FILE, FIRST_TEXT, LAST_TEXT, PROGRAMS, TASK
from tests.support.scripted import Script

collect_ignore_glob = [] if os.environ.get("TAICHI_TEST_AGENTS") else ["test_*.py"]


class Agents:
    """Each is a tenant, and has its own home and working folder."""

    def __init__(self, stack, monkeypatch, folder, proxy):
        self.script = Script(stack, monkeypatch, self._answer_to)
        self._stack, self._folder, self._proxy = stack, folder, proxy
        self._log, self._edits = folder / "requests.jsonl", {}

    def settings(self, whole_tool_calls=False):
        slos = {"ttft": "10s", "tpot": "50ms", "whole_tool_calls": whole_tool_calls}
        tenants = {
            name: {"keys": [f"dummy-{name}"], "default_class": "coding"}
            for name in (*PROGRAMS, "other")
        }
        return {
            "models": {"emulated": {"aliases": ["claude-*"]}},
            "classes": {"coding": slos},
            "tenants": tenants,
            "request_log": str(self._log),
        }

    async def run(self, name):
        """Returns its exit code, what it printed, and what is in the file."""
        home, work, temporary = (self._folder / name / each for each in ("home", "work", "tmp"))
        for folder in (home, work, temporary):
            folder.mkdir(parents=True)
        setup = PROGRAMS[name](self._stack.url, f"dummy-{name}", work / FILE)
        self._edits[name] = setup.edit
        for path, text in setup.files.items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), self._proxy)
        proxies["NO_PROXY"] = "127.0.0.1,localhost"
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(temporary)}
        environment |= proxies | {key.lower(): value for key, value in proxies.items()}
        command = [part.replace(TASK, f"{TASK} ({name})") for part in setup.command]
        code, output = await _run(command, work, environment | setup.environment)
        print(f"{name} exited with {code}:\n{output}")
        return code, output, (work / FILE).read_text() if (work / FILE).exists() else None

    def requests(self, name):
        lines = [json.loads(line) for line in self._log.read_text().splitlines()]
        return [line for line in lines if line.get("tenant") == name]

    def _answer_to(self, conversation):
        for name, edit in self._edits.items():
            # A call with no tools, such as for a title, is no turn of the task.
            has_tools = conversation.startswith("<|start|>[")
            if f"{TASK} ({name})" in conversation and (has_tools or name == "aider"):
                return LAST_TEXT if CONTENT in conversation else FIRST_TEXT + edit
        return None


async def _run(command, folder, environment):
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        *command,
        **pipes,
        stderr=asyncio.subprocess.STDOUT,
        cwd=folder,
        env=environment,
        start_new_session=True,
    )
    try:
        output, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output.decode(errors="replace")


async def _copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.fixture
async def agents(stack, monkeypatch, tmp_path):
    async def allow_only_the_gateway(reader, writer):
        """Qwen Code ignores NO_PROXY, so it comes here for the gateway too."""
        head, gateway = await reader.readuntil(b"\r\n\r\n"), urlsplit(stack.url)
        if not head.startswith(f"CONNECT {gateway.netloc} ".encode()):
            print("The proxy refused", head.splitlines()[0])
            writer.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
            return writer.close()
        answers, requests = await asyncio.open_connection(gateway.hostname, gateway.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(_copy(reader, requests), _copy(answers, writer))

    async with await asyncio.start_server(allow_only_the_gateway, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        yield Agents(stack, monkeypatch, tmp_path, f"http://127.0.0.1:{port}")
