"""How vLLM groups layers so that they can share one pool of blocks.

Layers that keep the same tokens form a bucket. Buckets are cut into groups that take about the same bytes for a block,
and a request takes blocks from every group.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from safeserve.budget.parts import Kind
from safeserve.engine.release import Feature, Release
from safeserve.units import ceil_div


@dataclass(frozen=True)
class Bucket:
    kind: Kind
    window: int
    block_tokens: int


@dataclass(frozen=True)
class Grouping:
    block_bytes: int
    groups: Mapping[Bucket, int]  # how many of each


Layers = Mapping[tuple[Bucket, int], int]  # how many layers there are, by their bucket and the bytes of their page


def _by_bucket(layers: Layers) -> dict[Bucket, Counter[int]]:
    buckets: dict[Bucket, Counter[int]] = {}
    for (bucket, page), count in layers.items():
        buckets.setdefault(bucket, Counter())[page] += count
    return buckets


def _widest(pages: Counter[int], groups: int) -> int:
    return sum(page * ceil_div(count, groups) for page, count in pages.items())


def with_equal_pages(layers: Layers, release: Release) -> Grouping:
    """The usual way: smaller pages hold more tokens, or are padded, until all pages are equal."""
    buckets = _by_bucket(layers)
    if len(buckets) <= 1:
        return Grouping(sum(_widest(pages, 1) for pages in buckets.values()), dict.fromkeys(buckets, 1))
    largest = max(page for _, page in layers)
    counts: Counter[Bucket] = Counter()
    for (bucket, page), count in layers.items():
        growth = 1 if bucket.kind is Kind.STATE or largest % page else largest // page
        counts[replace(bucket, block_tokens=bucket.block_tokens * growth)] += count
    fewest, most = min(counts.values()), max(counts.values())
    padded = 1.5 if release.has(Feature.WIDER_PADDING) else 1.25 if release.has(Feature.PADDED_GROUPS) else 1
    size = most if most < fewest * padded else fewest
    return Grouping(size * largest, {bucket: ceil_div(count, size) for bucket, count in counts.items()})


def with_packed_pages(layers: Layers) -> Grouping:
    """Pages of different sizes lie side by side. A bucket that repeats one set of pages is cut into equal groups."""
    buckets = _by_bucket(layers)
    repeats = {bucket: max(pages.values()) for bucket, pages in buckets.items() if len(set(pages.values())) == 1}
    least = max((count for bucket, count in repeats.items() if len(buckets[bucket]) > 1), default=0)
    groups = dict.fromkeys(buckets, 1)
    if least:  # The size that needs the least padding, and the largest of those.
        sizes = range(max(repeats.values()), least - 1, -1)
        size = min(sizes, key=lambda size: sum(-count % size for count in repeats.values()))
        groups |= {bucket: ceil_div(count, size) for bucket, count in repeats.items()}
    return Grouping(max(_widest(pages, groups[bucket]) for bucket, pages in buckets.items()), groups)
