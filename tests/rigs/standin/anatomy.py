"""What a model's config means for the stand-in: the bytes of its weights, and the blocks of its cache."""

from math import ceil


def state_layers(model):
    period = model.get("full_attention_interval")
    return model["num_hidden_layers"] // period * (period - 1) if period else 0


def _delta_net_widths(model):
    values = model["linear_num_value_heads"] * model["linear_value_head_dim"]
    return values, values + 2 * model["linear_num_key_heads"] * model["linear_key_head_dim"]


def parameters(model):
    """Those in the decoder's layers, and those in the embedding tables."""
    hidden, heads, layers = model["hidden_size"], model["num_attention_heads"], model["num_hidden_layers"]
    attention = 2 * hidden * model["head_dim"] * (heads + model["num_key_value_heads"])
    if rank := model.get("kv_lora_rank"):
        plain, rotary, value = model["qk_nope_head_dim"], model["qk_rope_head_dim"], model["v_head_dim"]
        attention = hidden * (heads * (plain + rotary + value) + rank + rotary) + rank * heads * (plain + value)
    mixers = attention * layers
    if states := state_layers(model):
        values, channels = _delta_net_widths(model)
        gate = hidden * model["head_dim"] * heads
        mixers = (attention + gate) * (layers - states) + hidden * (channels + 2 * values) * states
    experts = model.get("num_experts") or model.get("n_routed_experts", 0)
    mlp = 3 * hidden * (experts * model["moe_intermediate_size"] if experts else model["intermediate_size"])
    tables = model["vocab_size"] * hidden * (1 if model["tie_word_embeddings"] else 2)
    return mixers + layers * (mlp + experts * hidden + 2 * hidden), tables


def weight_bytes(model, flags):
    in_layers, tables = parameters(model)
    loaded = {None: 2, "fp8": 1, "fp8_per_tensor": 1}.get(flags.quantization, 0.6)
    in_layers *= (0.52 if "quantization_config" in model else loaded) / flags.tensor_parallel
    others = tables
    if (tower := model.get("vision_config", {})).get("depth") and not flags.text_only:
        others += tower["depth"] * tower["hidden_size"] * (4 * tower["hidden_size"] + 3 * tower["intermediate_size"])
    widths = 9 * model["hidden_size"] + 3 * model["intermediate_size"]
    widths += 2 * model["num_key_value_heads"] * model["head_dim"]
    others += flags.lora_slots * flags.lora_rank * widths * model["num_hidden_layers"]
    return max(0, in_layers - flags.offload_gib * 2**30) + 2 * others / flags.tensor_parallel


class Blocks:
    """The cache's blocks: their size, and how many one request takes."""

    def __init__(self, world, model, flags, batched):
        self.tokens = 64 if world.since(34) else 16
        heads = max(1, model["num_key_value_heads"] // flags.tensor_parallel)
        latent = model.get("kv_lora_rank", 0) + model.get("qk_rope_head_dim", 0)
        token_bytes = (latent or 2 * heads * model["head_dim"]) * (1 if flags.fp8 else 2)
        layers, self.window, self.for_states = model["num_hidden_layers"], 0, 0
        if model.get("sliding_window") and world.since(9, 1):
            layers //= 2
            self.window = model["sliding_window"] - 1 + batched * (2 if world.since(26) else 1)
        if states := state_layers(model):
            values, channels = _delta_net_widths(model)
            state = 2 * ((3 + flags.drafts) * channels + values * model["linear_key_head_dim"]) / flags.tensor_parallel
            layers -= states
            self.tokens *= ceil(state / (self.tokens * token_bytes))
            self.for_states = states // layers * (1 + world.since(28) + world.since(35) + flags.drafts)
        self.bytes = self.tokens * layers * token_bytes

    def for_request(self, length):
        sliding = ceil(min(length, self.window) / self.tokens) + 1 if self.window else 0
        return ceil(length / self.tokens) + sliding + self.for_states
