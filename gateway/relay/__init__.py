"""A request's life: its legs, its seams, and the one answer that its client sees.

`lifecycle` takes `events` through the table in `states`, and returns `commands`, with no I/O. A
`driver` carries them out. An `answer` plugs into it: `stitched` from token ids, or `forwarded` as
it comes. Each has a `commit_point`, and a way to `resume` from there.
"""
