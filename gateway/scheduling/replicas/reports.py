"""What replicas tell each other. Times are ages in seconds, so that clocks may differ.

A reader ignores fields that it does not know, so one with a default may be added at the end.
"""

import msgspec

from gateway.scheduling.job import Stage
from gateway.scheduling.spec import JobSpec


class JobNews(msgspec.Struct, array_like=True):
    id: int
    age: float
    # Its prefix is sent only the first time.
    spec: JobSpec
    # Its session's opaque id, and what its place there adds to its TTFT SLO.
    session: str
    allowance: float
    stage: Stage
    backend: str
    generated: int
    first_token_age: float | None
    last_token_age: float
    completed: bool
    # Where its running slice ends, if it has one; and what its backend reported as cached.
    slice_end: int | None
    cached: int | None


class Lesson(msgspec.Struct, array_like=True):
    """What has been learned of one backend."""

    backend: str
    chunk_size: int
    # For each of the latency model's fits: its samples, its scale and its weights.
    fits: list[tuple[int, float, list[float]]]
    prefix_marks: list[int]


class Report(msgspec.Struct, omit_defaults=True):
    jobs: list[JobNews] = []
    # For each running stream: its id, its tokens so far, and the age of the last.
    tokens: list[tuple[int, int, float]] = []
    decode_heavy: list[str] | None = None
    # `jobs` lists every job of the sender's, so any other has ended.
    whole: bool = False
    lessons: list[Lesson] = []
