"""A profile as the keyword arguments of vLLM's `LLM(...)`."""

import json
import os
from collections.abc import Iterator

from safeserve.budget.setup import Card
from safeserve.engine import shell
from safeserve.engine.command import Command, config_words
from safeserve.engine.keywords import keywords, servers_own_flags
from safeserve.engine.secrets import VARIABLES
from safeserve.engine.vllm_settings import read_settings
from safeserve.preflight.machine import Machine
from safeserve.profiles.document import settings_of
from safeserve.profiles.exports.service import Service

_BATCH = "max-num-batched-tokens"


def _command(service: Service) -> Command:
    """Without its secrets."""
    return Command.parse(config_words(settings_of(service.command)), service.command.release)


def _servers_batch(service: Service) -> int | None:
    """`LLM(...)` batches up to four times the tokens that the server does by default, which takes more memory."""
    command, kind = _command(service), service.card
    if command.given(_BATCH) or not kind:
        return None
    settings, card = read_settings(command, {}), Card(kind.name, kind.total_bytes, kind.total_bytes)
    setup = Machine.take(command, settings, os.environ, use_hub=False, card=card).setup
    # For the others vLLM raises its default, to hold a whole prompt or a whole image.
    is_plain = setup.model and not (setup.shape.vision or setup.shape.audio or setup.shape.pooling)
    return setup.limits(settings).batched_tokens if is_plain else None


def kwargs(service: Service) -> str:
    batch = _servers_batch(service)
    return json.dumps(keywords(_command(service).changed({_BATCH: str(batch)} if batch else {})), indent=2) + "\n"


def kwargs_caveats(service: Service) -> Iterator[str]:
    command = _command(service)
    left_out = servers_own_flags(command) + ["api-key"] * (VARIABLES["api-key"] in service.needs.secrets)
    if left_out:
        yield f"left out, since only the server takes them: {', '.join(f'--{name}' for name in left_out)}"
    variables = [f"{name}={shell.quote(value)}" for name, value in service.needs.variables.items()]
    if needed := variables + [VARIABLES["hf-token"]] * (VARIABLES["hf-token"] in service.needs.secrets):
        yield f"set these variables before vLLM is imported: {' '.join(needed)}"
    if batch := _servers_batch(service):
        yield f"max_num_batched_tokens is added: the server had {batch} by default, and LLM(...) may take more"
    elif not command.given(_BATCH):
        yield "LLM(...) batches more tokens by default than the server, which takes memory; `tune` pins that limit"
    if unknown := [f"--{entry.name}" for entry in command.entries if not entry.known]:
        yield f"kept, but not known here, so LLM(...) may refuse them: {', '.join(unknown)}"
    if keywords(command).get("data_parallel_size", 1) != 1:
        yield "LLM(...) refuses a data_parallel_size above 1 in a single process"
