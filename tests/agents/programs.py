"""How each agent is pointed at the gateway, kept off the network, and made to write a file."""

import json
from dataclasses import dataclass, field

from tests.support.scripted import tool_call

TASK = "Please write down the tide table."
FILE = "tides.txt"
CONTENT = "High water comes at six and low water follows at noon"
FIRST_TEXT = "I will put the table in a file, so that the harbour can read it in the morning."
LAST_TEXT = "The table is written, and nothing else has changed."


@dataclass
class Setup:
    command: list
    # What the model writes to have the file made.
    edit: str
    environment: dict
    # By their paths in the home folder.
    files: dict = field(default_factory=dict)


def claude(url, key, path):
    return Setup(
        ["claude", "--permission-mode", "acceptEdits", "-p", TASK],
        tool_call("Write", {"file_path": str(path), "content": f"{CONTENT}\n"}),
        {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": key,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "32000",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "131072",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        },
    )


def codex(url, key, path):
    config = f"""
        model = "emulated"
        model_provider = "taichi"
        model_context_window = 131072
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features = {{apps = false, plugins = false, daemon_auto_start = false}}

        [model_providers.taichi]
        name = "taichi"
        base_url = "{url}/v1"
        env_key = "GATEWAY_KEY"
    """
    return Setup(
        ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
        tool_call("exec_command", {"cmd": f"echo {CONTENT} >> {path.name}", "login": False}),
        {"GATEWAY_KEY": key},
        {".codex/config.toml": config},
    )


def opencode(url, key, path):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:GATEWAY_KEY}"},
        "models": {"emulated": {"limit": {"context": 131072, "output": 32000}}},
    }
    config = {"model": "taichi/emulated", "provider": {"taichi": provider}, "share": "disabled"}
    unwanted = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    # It would also install a package for plugins to use.
    offline = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted} | {
        "npm_config_offline": "true"
    }
    return Setup(
        ["opencode", "run", TASK],
        tool_call("write", {"filePath": str(path), "content": f"{CONTENT}\n"}),
        {"GATEWAY_KEY": key} | offline,
        {".config/opencode/opencode.json": json.dumps(config)},
    )


def qwen(url, key, path):
    settings = {
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
        "telemetry": {"enabled": False},
        "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False},
    }
    return Setup(
        ["qwen", "--approval-mode", "auto-edit", "-p", TASK],
        tool_call("write_file", {"file_path": str(path), "content": f"{CONTENT}\n"}),
        {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key, "OPENAI_MODEL": "emulated"},
        {".qwen/settings.json": json.dumps(settings)},
    )


def aider(url, key, path):
    flags = "--no-analytics --no-check-update --no-show-release-notes --no-git --no-pretty"
    # With no entry for its model, it downloads a list of models.
    known = {"openai/emulated": {"max_input_tokens": 131072, "litellm_provider": "openai"}}
    return Setup(
        ["aider", "--model", "openai/emulated", *flags.split(), "--message", TASK, path.name],
        f"\n\n{path.name}\n```\n{CONTENT}\n```\n",
        {
            "OPENAI_API_BASE": f"{url}/v1",
            "OPENAI_API_KEY": key,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        {".aider.model.metadata.json": json.dumps(known)},
    )


PROGRAMS = {each.__name__: each for each in (claude, codex, opencode, qwen, aider)}
