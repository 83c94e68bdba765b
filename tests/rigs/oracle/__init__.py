"""The official vLLM as the judge of weights and cache layout. `scripts/ask-oracle` refreshes `answers.json`."""
