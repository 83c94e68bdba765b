"""Well-known GPUs, for planning on a machine that has none of them."""

import re
from difflib import get_close_matches

from safeserve.errors import UsageError
from safeserve.units import GIB, MIB

# GiB as CUDA reports it in public vLLM logs, which is less than the size on the box.
_LOGGED_GIB = {
    "T4": 14.56,
    "L4": 22.03,
    "A10G": 22.06,
    "RTX 3090": 23.56,
    "RTX 4090": 23.52,
    "RTX 5080": 15.92,
    "RTX 5090": 31.36,
    "RTX A5000": 23.56,
    "RTX A6000": 47.4,
    "RTX PRO 6000 Blackwell": 94.97,
    "V100 32GB": 31.74,
    "L40S": 44.39,
    "A100 80GB": 79.25,
    "H100 80GB": 79.19,
    "B200": 178.35,
    "GB10": 121.7,
    "MI350X": 287.98,
}
# The maker's size less the driver's usual share; `--vram` gives an exact figure.
_APPROXIMATE_GIB = {
    "RTX 3060": 11.6,
    "RTX 3070": 7.7,
    "RTX 3080": 9.7,
    "RTX 4060": 7.7,
    "RTX 4060 Ti 16GB": 15.6,
    "RTX 4070": 11.6,
    "RTX 4080": 15.6,
    "RTX 5070": 11.6,
    "RTX 5070 Ti": 15.5,
    "RTX A4000": 15.6,
    "RTX 6000 Ada": 47.4,
    "V100 16GB": 15.7,
    "A10": 22.0,
    "A40": 44.4,
    "L40": 44.4,
    "A100 40GB": 39.4,
    "H100 NVL": 93.0,
    "H20": 95.0,
    "H200": 139.8,
    "B300": 267.7,
    "MI300X": 191.9,
}
_CARDS = _LOGGED_GIB | _APPROXIMATE_GIB
_FILLER = re.compile(r"nvidia|geforce|tesla|amd|instinct|rtx|sxm\d?|pcie|hbm\de?|generation|(?<=\d)gi?b\b|[^a-z0-9]")


def _key(name: str) -> str:
    return _FILLER.sub("", name.lower())


def find_card(name: str) -> tuple[str, int]:
    """The catalogue's name and total bytes for a loosely spelled GPU."""
    wanted = _key(name)
    matches = [known for known in _CARDS if _key(known) == wanted]
    # A name may leave out whole words at its end; the more common variant is listed first.
    matches += [known for known in _CARDS if wanted and wanted == _key(known.rpartition(" ")[0])]
    if matches:
        return matches[0], int(_CARDS[matches[0]] * GIB)
    by_key = {_key(known): known for known in _CARDS}
    near = [by_key[key] for key in get_close_matches(wanted, by_key, n=5, cutoff=0.4)] or list(_LOGGED_GIB)
    raise UsageError(f"unknown GPU {name!r}. Near ones: {', '.join(near)}. For any other, give its size: --vram 24GiB")


def parse_vram(text: str) -> int:
    """GPU memory is sold in binary units whatever the label, so GB is read as GiB."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*(?:([mg])(?:i?b)?)?\s*", text.lower())
    amount = int(float(match[1]) * (MIB if match[2] == "m" else GIB)) if match else 0
    if not 256 * MIB <= amount <= 4096 * GIB:
        raise UsageError(f"--vram {text!r}: give one card's memory, such as 24GiB or 24564MiB")
    return amount
