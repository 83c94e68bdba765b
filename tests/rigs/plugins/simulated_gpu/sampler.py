"""The sampler's memory. vLLM's file has the same name, which a diagnosis reads from tracebacks."""

from .card import CARD

BYTES_PER_LOGIT = 16  # The logits in float32, and the copies that sorting them makes.


class Sampler:
    def __init__(self, vocab_size):
        self.vocab_size = vocab_size
        self.factor = 1

    def __call__(self, requests):
        with CARD.borrow(BYTES_PER_LOGIT * requests * self.vocab_size * self.factor):
            return
