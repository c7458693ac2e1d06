"""Opt-in tests against real llama.cpp and Ollama. See docs/architecture.md."""

import os

collect_ignore_glob = [] if os.environ.get("TAICHI_TEST_GGUF") else ["test_*.py"]
