"""Timed vLLM: vLLM as PyPI ships it, whose forward pass is a sleep of the time that a GPU takes.

`plugin/` runs inside vLLM's processes, and finds its way there through `site/`. It may import only
the standard library, what `requirements.txt` lists, `settings.py` and `step_times.py`.
"""
