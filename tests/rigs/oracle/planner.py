"""Runs in vLLM's environment. Reads one JSON question to a line, and answers with vLLM's own weights and cache plan.

It builds the model for the first rank alone, and starts no server: that takes seconds, and little RAM for any number of
ranks. Importing vLLM takes most of the time, so it is done once and each question is answered in a fork.
"""

import gc
import json
import os
import sys
import traceback
from types import SimpleNamespace

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import dummy_loader
from vllm.model_executor.model_loader import utils as loader_utils
from vllm.model_executor.models import registry
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker import gpu_worker, workspace
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm.v1.worker.worker_base import WorkerBase

PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
# Objects from these packages may keep tensors outside any module's parameters.
HOLDERS = ("vllm.model", "vllm.v1.attention", "vllm.third_party", "vllm.lora")
STEPS_THAT_NEED_A_GPU = [
    "set_mamba_block_size",
    "set_kv_cache_layout",
    "initialize_from_config",
    "compile_or_warm_up_model",
]


def nothing(*args, **kwargs):
    pass


def held_bytes(root):
    """What the model keeps. The allocator's count would include the workspaces of libraries."""
    seen, storages, pending = set(), {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, StageMissingLayer):  # That holds a part which is never loaded.
            continue
        seen.add(id(item))
        if torch.is_tensor(item):
            storages[item.untyped_storage()._cdata] = item.untyped_storage().nbytes() if item.is_cuda else 0
        elif isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, torch.nn.Module) or type(item).__module__.startswith(HOLDERS):
            pending += getattr(item, "__dict__", {}).values()
    return sum(storages.values())


def join_imaginary_ranks(config):
    """This process is rank 0, in a group whose other ranks do not exist."""
    size = config.parallel_config.world_size
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks=None, **options: new_group(ranks, backend="fake")
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    MessageQueue.create_from_process_group = nothing
    gpu_worker.init_worker_distributed_environment(config, 0, None, 0, "fake")


def load(config):
    workspace.init_workspace_manager(torch.device("cuda:0"))
    model = dummy_loader.DummyModelLoader(config.load_config).load_model(config, config.model_config)
    parts = [model]
    if config.lora_config:
        from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

        parts.append(LoRAModelRunnerMixin().load_lora_model(model, config, torch.device("cuda:0")))
    if config.speculative_config and config.speculative_config.method == "mtp":
        layers = config.compilation_config.static_forward_context
        targets = set(layers)
        parts.append(load_eagle_model(model, config))
        for name in set(layers) - targets:
            layers[name].is_draft_layer = True
    return parts


def plan_cache(config):
    worker = SimpleNamespace(vllm_config=config)
    executor = SimpleNamespace(
        get_kv_cache_layer_configs=lambda: [get_kv_cache_layer_configs(config)],
        get_supported_kv_cache_layouts=lambda: [WorkerBase.get_supported_kv_cache_layouts(worker)],
        determine_available_memory=lambda: [config.cache_config.kv_cache_memory_bytes],
        **dict.fromkeys(STEPS_THAT_NEED_A_GPU, nothing),
    )
    current_platform.update_block_size_for_backend(config)
    return EngineCore._initialize_kv_caches(SimpleNamespace(model_executor=executor), config)


def ask(folder, flags):
    arguments = PARSER.parse_args(["--model", folder, "--skip-tokenizer-init", "--load-format", "dummy", *flags])
    config = EngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    with set_current_vllm_config(config):
        join_imaginary_ranks(config)
        parts = load(config)
        plan = plan_cache(config)
    gc.collect()
    for name, parameter in parts[0].named_parameters():  # For whoever reads the log to add a family.
        print("parameter", name, list(parameter.shape), parameter.dtype)
    for group in plan.kv_cache_groups:
        print("group", group.manager_config, *set(group.kv_cache_specs.values()))
    groups = [
        [
            len(group.layer_names),
            group.block_size,
            group.page_size_bytes,
            group.max_allocated_blocks_per_request(config),
        ]
        for group in plan.kv_cache_groups
    ]
    concurrency = config.cache_config.kv_cache_max_concurrency if groups else None
    return {
        "weights_bytes": held_bytes(parts),
        "max_concurrency": concurrency,
        "blocks": plan.num_blocks,
        "groups": groups,
    }


def answer_in_a_fork(question):
    if os.fork():
        if os.wait()[1]:
            print(json.dumps({"error": "vLLM crashed"}), flush=True)
        return
    answers = os.dup(1)
    log = os.open(question.pop("log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        answer = ask(**question)
    except BaseException as error:
        traceback.print_exc()
        answer = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    sys.stdout.flush()
    os.write(answers, json.dumps(answer).encode() + b"\n")
    os._exit(0)


def main():
    loader_utils.record_metadata_for_reloading = nothing  # Its records would keep replaced weights alive.
    registry._run_in_subprocess = lambda function: function()
    import vllm.model_executor.models.qwen3_vl  # noqa: F401  (it imports most of what other models need)

    gc.freeze()
    for line in sys.stdin:
        answer_in_a_fork(json.loads(line))


main()
