"""A stand-in `vllm` that starts in a fraction of a second: real processes, signals and HTTP over a memory ledger.

It shares no code with safeserve. `STANDIN` holds the fields of `ledger.World` as JSON.
"""
