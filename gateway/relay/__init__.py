"""A request's life: its legs, its seams, and the one answer that its client sees.

A **trip** is a request's state machine, and has no I/O. There are two kinds. A `journey` stitches
vLLM's chat and completion legs into one `answer`, and can move with its KV. A `passage` passes
events on as they come, for the other routes and the other engines. `reader` turns a leg's bytes
into a trip's events, and `runner` connects a trip to the sockets.
"""
