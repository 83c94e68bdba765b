"""Takes a GPU's memory through PyTorch. For each number of GiB on its input, it leaves only that free."""

import sys

import torch

GIB = 2**30
held = []
for line in sys.stdin:
    # In pieces, since the driver may not have all of it in one.
    while (surplus := int(torch.cuda.mem_get_info()[0] - float(line) * GIB)) > 2**24:
        held.append(torch.empty(min(surplus, GIB), dtype=torch.uint8, device="cuda"))
    print("done", flush=True)
