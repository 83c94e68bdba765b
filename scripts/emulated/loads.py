"""What clients ask of a server. Each load fits itself to the served context, and gives a path and a body."""

import base64
import random

COMPLETIONS = "/v1/completions"
# A longer prompt takes only more steps of the same size.
LONGEST_PROMPT_TOKENS = 40_000
NEW_TOKENS = 4
IMAGE_SIDE = 3500  # as many pixels as a phone's photograph


def _completion(tokens, seed=0, **options):
    """The prompts differ, so that the prefix cache saves no work."""
    prompt = random.Random(seed).choices(range(10, 200), k=tokens)
    return COMPLETIONS, {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, **options}


def _fitting(tokens, context):
    return min(tokens, context - NEW_TOKENS)


def hello(context):
    return _completion(16)


def long_prompt(context):
    return _completion(_fitting(LONGEST_PROMPT_TOKENS, context))


def prompt_logprobs(context):
    """As an evaluation sends them."""
    return _completion(_fitting(8000, context), prompt_logprobs=1)


def many_requests(context):
    """One request holds all the prompts, so that they reach the engine together."""
    path, body = _completion(1, top_p=0.9, logprobs=5, max_tokens=16)
    return path, body | {"prompt": [_completion(64, seed)[1]["prompt"] for seed in range(256)]}


def photograph(context):
    black = b"P4 %d %d\n" % (IMAGE_SIDE, IMAGE_SIDE) + bytes((IMAGE_SIDE + 7) // 8 * IMAGE_SIDE)
    image = {"url": f"data:image/x-portable-bitmap;base64,{base64.b64encode(black).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is this?"}]
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS}


LOADS = {load.__name__: load for load in (hello, long_prompt, prompt_logprobs, many_requests, photograph)}
