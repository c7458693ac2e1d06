"""A server's KV is a file, so that another server on this machine can read it."""

from functools import cache

import numpy


@cache
def mapped(folder):
    """Once in a process, so that the worker and the link see it at one address."""
    return numpy.asarray(numpy.memmap(f"{folder}/kv", numpy.int8, "r+"))


def create(folder, size):
    with open(f"{folder}/kv", "ab") as file:
        file.truncate(size)
    return mapped(folder)
