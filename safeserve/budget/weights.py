"""The bytes of weights on the fullest GPU."""

from dataclasses import dataclass

from safeserve.budget.setup import Model, Setup
from safeserve.budget.shape import Layer, Shape, bits_for
from safeserve.engine.knobs import Knobs
from safeserve.units import GIB, ceil_div


@dataclass(frozen=True)
class _Parts:
    """A checkpoint's bytes, by how vLLM spreads them over GPUs."""

    embedding: float  # one table; an untied model has two
    dense: float
    key_value: float  # the share of `dense` that is copied when ranks outnumber KV heads
    experts: float
    vision: float

    def total(self, shape: Shape) -> float:
        return self.embedding * (1 if shape.tied else 2) + self.dense + self.experts + self.vision


def _parts(shape: Shape, bits: float | None, dtype_bytes: int) -> _Parts:
    quantized = bits / 8 if bits else dtype_bytes
    dense_bytes = dtype_bytes if shape.only_experts_quantized else quantized
    attention_layers = shape.count(Layer.FULL) + shape.count(Layer.SLIDING)
    mlp_layers, matrices = shape.count(Layer.NO_CACHE) or len(shape.layers), 3 if shape.gated else 2
    dense = attention_layers * shape.attention_parameters + shape.count(Layer.STATE) * shape.state_parameters
    dense += matrices * shape.hidden * (mlp_layers - shape.expert_layers) * shape.mlp
    dense += shape.expert_layers * shape.hidden * (matrices * shape.shared_mlp + shape.experts)
    key_value = 0 if shape.latent else attention_layers * 2 * shape.hidden * shape.kv_heads * shape.head_dim
    tower = shape.vision
    return _Parts(
        embedding=shape.vocab * shape.hidden * dtype_bytes,
        dense=dense * dense_bytes,
        key_value=key_value * dense_bytes,
        experts=shape.expert_layers * shape.experts * matrices * shape.hidden * shape.expert_mlp * quantized,
        vision=tower.layers * tower.hidden * (4 * tower.hidden + tower.mlp_width) * dtype_bytes if tower else 0,
    )


def _checkpoint_scale(model: Model) -> float:
    """How the checkpoint's real size corrects the size that the config implies."""
    shape = model.shape
    if not model.checkpoint_bytes:
        return 1
    stored = _parts(shape, shape.weight_bits, shape.dtype_bytes)
    implied = stored.total(shape)
    # A checkpoint may also hold a copy of a tied embedding, and draft layers, which are not loaded.
    layer = (stored.dense + stored.experts) / len(shape.layers)
    extras = (0, stored.embedding if shape.tied else 0, shape.draft_layers * layer)
    unloaded = min(extras, key=lambda extra: abs((model.checkpoint_bytes or 0) - extra - implied))
    scale = (model.checkpoint_bytes - unloaded) / implied
    # Twice the expected size is float32 under a config that does not say so; vLLM halves it again.
    return scale / 2 if 1.9 < scale < 2.1 and not shape.weight_bits else scale


def activation_dtype_bytes(setup: Setup) -> int:
    """vLLM runs float32 checkpoints in 16 bits unless told otherwise."""
    return 4 if setup.options.dtype in ("float", "float32") else 2


def weight_bytes(setup: Setup, knobs: Knobs, model: Model, is_draft: bool = False) -> int:
    shape, options, tensor = model.shape, setup.options, knobs.tensor_parallel
    bits = shape.weight_bits or bits_for(options.quantization or "", {})
    parts = _parts(shape, bits, activation_dtype_bytes(setup))
    stages, layers = options.pipeline_parallel, len(shape.layers)
    in_layers = parts.dense / tensor + parts.key_value * max(0, 1 / shape.kv_heads - 1 / tensor)
    # Experts are spread over the data-parallel ranks too, with or without expert parallelism.
    in_layers += parts.experts / (tensor * options.data_parallel)
    total = in_layers * ceil_div(layers, stages) / layers
    total += parts.embedding * (1 if shape.tied or stages > 1 else 2) / tensor
    total += 0 if knobs.text_only else parts.vision / tensor
    total *= _checkpoint_scale(model)
    if not is_draft:
        total += _extras(setup, knobs, model, in_layers / layers)
        total -= min(in_layers / stages, (knobs.cpu_offload_gb or 0) * GIB)
    return int(total)


def _extras(setup: Setup, knobs: Knobs, model: Model, layer_bytes: float) -> float:
    shape, options = model.shape, setup.options
    # A LoRA slot is a pair of thin matrices for each of a layer's seven projections.
    widths = 9 * shape.hidden + 3 * shape.mlp + 2 * shape.kv_heads * shape.head_dim
    extras: float = options.lora_slots * options.lora_rank * widths * len(shape.layers) * 2 / knobs.tensor_parallel
    if model.draft:
        return extras + weight_bytes(setup, knobs, model.draft, is_draft=True)
    return extras + (shape.draft_layers * layer_bytes if options.speculative_tokens else 0)
