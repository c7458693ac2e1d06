"""A request's life: its legs, its seams, and the one answer that its client sees.

`journey` is the state machine, and has no I/O. `legs` writes each leg's body, `reader` turns a
leg's bytes into events, and `answer` stitches them. `runner` connects all that to sockets.
"""
