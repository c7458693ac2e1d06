"""What takes the place of a GPU, and of the NIXL library, inside vLLM."""


def platform_name():
    return "loadtests.timed.plugin.platform.TimedPlatform"
