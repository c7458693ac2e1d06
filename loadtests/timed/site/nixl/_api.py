"""The name under which vLLM's connector looks for the NIXL library."""

from loadtests.timed.plugin.link import Agent as nixl_agent

__all__ = ["nixl_agent"]
