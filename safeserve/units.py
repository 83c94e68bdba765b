"""Sizes and counts, as they are read and shown."""

KIB, MIB, GIB = 2**10, 2**20, 2**30


def size(amount: float) -> str:
    if abs(amount) >= GIB:
        return f"{amount / GIB:.2f} GiB"
    return f"{amount / MIB:.0f} MiB" if abs(amount) >= MIB or not amount else f"{amount / KIB:.0f} KiB"


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, step: int) -> int:
    return ceil_div(number, step) * step


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else noun + 's'}"
