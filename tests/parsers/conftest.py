"""Opt-in tests against vLLM's own parsers. See docs/architecture.md."""

import os

collect_ignore_glob = [] if os.environ.get("TAICHI_TEST_VLLM_PYTHON") else ["test_*.py"]
