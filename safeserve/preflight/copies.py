"""The quantized copies of a model that are the same model, as far as their files show."""

from typing import Any

from safeserve.budget.shape import Shape
from safeserve.planning.variants import Copy
from safeserve.preflight import hub_copies
from safeserve.preflight.description import describe_model
from safeserve.preflight.hub import ask_in_a_process
from safeserve.preflight.machine import Machine
from safeserve.preflight.model_files import from_answer, is_offline

_SAME_IN_CONFIG = ("architectures", "auto_map")
_SAME_IN_SHAPE = "layers hidden heads kv_heads vocab mlp experts active_experts expert_mlp caches vision audio pooling"


def _dimensions(shape: Shape) -> list[object]:
    return [getattr(shape, name) for name in _SAME_IN_SHAPE.split()]


def _as_copy(machine: Machine, answer: dict[str, Any]) -> Copy | None:
    files, own = from_answer(answer), machine.files.config or {}
    model = describe_model(files, machine.command.without(["quantization"]), machine.environ, use_hub=False)
    if not (model and model.shape.weight_bits and files.weight_bytes and files.config):
        return None
    is_same = all(files.config.get(key) in (None, own.get(key)) for key in _SAME_IN_CONFIG)
    is_same = is_same and _dimensions(model.shape) == _dimensions(machine.setup.shape)
    is_as_sure = set(model.shape.unmodelled) <= set(machine.setup.shape.unmodelled)
    return Copy(answer["name"], answer["commit"], model) if is_same and is_as_sure else None


def find_copies(machine: Machine) -> list[Copy]:
    """The owner's come first, and of each publisher's those with the most bits."""
    command, name = machine.command, machine.command.model or ""
    if not machine.files.commit or "/" not in name or is_offline(machine.environ):  # A folder has no commit.
        return []
    answers: dict[str, dict[str, Any]] = {}
    for line in ask_in_a_process(hub_copies.__name__, name, command.text("revision"), command.text("hf-token")):
        answers.setdefault(line.get("name", ""), {}).update(line)
    copies = filter(None, (_as_copy(machine, answer) for answer in answers.values() if "documents" in answer))
    order = [name.partition("/")[0], *hub_copies.PUBLISHERS]
    return sorted(
        copies,
        key=lambda one: (order.index(one.name.partition("/")[0]), -int(one.model.shape.weight_bits or 0), one.name),
    )
