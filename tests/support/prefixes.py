from gateway.prompts.prefixes import hash_prefixes


def prefix_marks(body, text, tokens, cache=""):
    return hash_prefixes(body, text, tokens, cache).marks(tokens)
