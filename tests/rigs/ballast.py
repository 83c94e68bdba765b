"""A process that takes a card's memory. For each number of GiB on its input, it grows until only that much is free.

With the path of a ledger and the card's size in GiB it books a simulated card. Without, it takes a real one's memory
through PyTorch.
"""

import sys

GIB = 2**30


def on_a_simulated_card(ledger, gib):
    from plugins.shared_card import SharedCard

    card, total = SharedCard(ledger), float(gib) * GIB

    def leave(free_bytes):
        assert card.hold(max(0, total - card.held_by_others() - free_bytes), total)

    return leave


def on_a_real_card():
    import torch

    held = []

    def leave(free_bytes):
        # In pieces, since the driver may not have all of it in one.
        while (surplus := int(torch.cuda.mem_get_info()[0] - free_bytes)) > 2**24:
            held.append(torch.empty(min(surplus, GIB), dtype=torch.uint8, device="cuda"))

    return leave


if __name__ == "__main__":
    leave = on_a_simulated_card(*sys.argv[1:]) if sys.argv[1:] else on_a_real_card()
    for line in sys.stdin:
        leave(float(line) * GIB)
        print("done", flush=True)
