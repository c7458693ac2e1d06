"""A request's life: its legs, its seams, and the one answer that its client sees.

`lifecycle` is the state machine, and has no I/O. An `answer` plugs into it: `stitched` from token
ids, or `forwarded` as it comes. `driver` carries its `commands` out. `forms` has each API's looks.
`prefixes` has the slices and pulls that may come before its first leg.
"""
