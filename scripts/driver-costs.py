#!/usr/bin/env python3
"""Prints what NVIDIA's driver and libraries take from a GPU for themselves. It needs only PyTorch.

Run it on a GPU that nothing else is starting or stopping on. It prints the same measurements on an emulated GPU, so
they check the constants in safeserve/emulator/driver_costs.py. `scripts/test --gpu` runs it on both.
"""

import argparse
import json
import tempfile

import torch
import torch.distributed
import torch.multiprocessing

WIDTH = 4096
# About as many kernels as in the graphs of an 8B model.
GRAPHS, PRODUCTS_IN_A_GRAPH = 40, 400


def outside_pytorch():
    """What is in use on the GPU, less what this process's allocator holds."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _hold_a_context(turns):
    torch.cuda.mem_get_info()
    turns.wait()
    turns.wait()


def context_bytes(processes):
    """Of a second process, so that a desktop or any other user of the GPU does not count."""
    before, turns = outside_pytorch(), processes.Barrier(2, timeout=300)
    child = processes.Process(target=_hold_a_context, args=[turns])
    child.start()
    turns.wait()
    grown = outside_pytorch() - before
    turns.wait()
    child.join()
    return grown


def library_bytes():
    """For the kinds of kernel in a step of a language model. vLLM loads some more of its own."""
    before = outside_pytorch()
    weights = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.float16)
    for tokens in (1, 16, 256, 2048):
        hidden = torch.nn.functional.embedding(torch.arange(tokens, device="cuda"), weights)
        hidden = torch.nn.functional.silu(torch.nn.functional.linear(hidden, weights)) * hidden
        logits = torch.nn.functional.linear(hidden, weights).float()
        logits.softmax(-1).sort().values.cumsum(-1).topk(5).values.argmax(-1)
    return outside_pytorch() - before


def graph_bytes():
    """For what all graphs share, and for each node. Each product is taken for one node."""
    weights = torch.randn(WIDTH, WIDTH, device="cuda", dtype=torch.float16)
    hidden = torch.randn(64, WIDTH, device="cuda", dtype=torch.float16)
    result = hidden @ weights

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(PRODUCTS_IN_A_GRAPH):
                torch.matmul(hidden, weights, out=result)
        graph.replay()
        return graph

    with_none = outside_pytorch()
    graphs = [capture()]
    with_one = outside_pytorch()
    graphs += [capture() for _ in range(GRAPHS)]
    each = (outside_pytorch() - with_one) // GRAPHS
    return {"first_graph_bytes": with_one - with_none - each, "graph_node_bytes": each // PRODUCTS_IN_A_GRAPH}


def _communicate(rank, folder, results):
    torch.cuda.set_device(rank)
    values = torch.ones(2**20, device="cuda")
    before = outside_pytorch()
    torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
    torch.distributed.all_reduce(values)
    results.put(outside_pytorch() - before)
    torch.distributed.destroy_process_group()


def communicator_bytes(processes):
    if torch.cuda.device_count() < 2:
        return None
    results = processes.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_communicate, (folder, results), nprocs=2)
    return max(results.get(), results.get())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    if not torch.cuda.is_available():
        parser.exit(1, "PyTorch sees no CUDA GPU.\n")
    card, processes = torch.cuda.get_device_properties(0), torch.multiprocessing.get_context("spawn")
    found = {
        "card": card.name,
        "pytorch": torch.__version__,
        "total_bytes": card.total_memory,
        "multiprocessors": card.multi_processor_count,
        "context_bytes": context_bytes(processes),
        "library_bytes": library_bytes(),
        **graph_bytes(),
        "communicator_bytes": communicator_bytes(processes),
    }
    lines = (f"{name:20}{'needs two cards' if value is None else value}" for name, value in found.items())
    print(json.dumps(found) if as_json else "\n".join(lines))


if __name__ == "__main__":
    main()
