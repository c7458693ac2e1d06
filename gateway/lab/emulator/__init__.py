"""A stand-in for a vLLM server: the engine model in real time, behind vLLM's HTTP protocol.

No model runs. Its text is a function of the tokens so far, so a wrong seam changes it. Where
real vLLM would corrupt an answer or crash, so does this, and it also counts a *violation*.
"""
