"""Turns a scan into findings, and says who holds the blocks that are not lost."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.reachability import PINNED, REGISTER
from memtrace.capture.image import Image
from memtrace.capture.stacks import Location
from memtrace.report.model import Holder, Kind
from memtrace.tracer.drafts import Draft, HolderDraft, blank_finding
from memtrace.tracer.scanning.scan import Scan
from memtrace.tracer.sites import from_allocators_caller, is_runtime, opens_a_stream, variable_at

Indices = NDArray[np.intp]

_CONTENT_BYTES = 32
_LONGEST_CHAIN_SHOWN = 6
_MOST_HOLDERS = 100


def leak_drafts(image: Image, scan: Scan, lost: Indices, contents: bool) -> list[Draft]:
    leaders = scan.reach.leaders[lost]
    hanging = lost[leaders != lost]
    leaks = {d.allocated: d for d in _drafts(image, scan, "leak", lost[leaders == lost], contents)}
    blocks = scan.reach.blocks
    pairs = blocks["site"][scan.reach.leaders[hanging]].astype(np.uint64) << np.uint64(32)
    pairs |= blocks["site"][hanging]
    for pair, _, count, size in _groups(pairs, blocks["size"][hanging]):
        if root := leaks.get(pair >> 32):
            root.dependents[pair & 0xFFFFFFFF] = count, size
    return [*leaks.values(), *_drafts(image, scan, "indirect-leak", hanging, contents)]


def still_reachable_drafts(image: Image, scan: Scan, kept: Indices, contents: bool) -> list[Draft]:
    """All that the program could have freed: the runtimes' own blocks are left out."""
    sites = scan.reach.blocks["site"][kept]
    made_by_runtime = [site for site in np.unique(sites).tolist() if _is_runtimes(image, site)]
    suspects = kept[np.isin(sites, made_by_runtime)]
    roots, places = np.unique(scan.reach.roots[scan.reach.tops(suspects)], return_inverse=True)
    held_by_runtime = np.array(
        [_is_runtimes_root(image, scan, root) for root in roots.tolist()], bool
    )
    left = np.setdiff1d(kept, suspects[held_by_runtime[places]])
    drafts = list(_drafts(image, scan, "still-reachable", left, contents))
    for draft in drafts[:_MOST_HOLDERS]:
        draft.holder = holder_of(image, scan, draft.allocated)
    return drafts


def holder_of(image: Image, scan: Scan, site: int) -> HolderDraft | None:
    reach, sites = scan.reach, scan.reach.blocks["site"]
    blocks = np.flatnonzero((sites == site) & (reach.parents >= 0))
    # Take the head of a list, not a link far down it.
    heads = blocks[(reach.parents[blocks] == blocks) | (sites[reach.parents[blocks]] != site)]
    if not len(heads):
        return None
    root, way = reach.chain(int(heads[len(heads) // 2]), _LONGEST_CHAIN_SHOWN)
    holder = _describe_root(image, scan, root)
    return HolderDraft(holder, sites[way].tolist()) if holder else None


def _drafts(
    image: Image, scan: Scan, kind: Kind, chosen: Indices, contents: bool
) -> Iterator[Draft]:
    blocks = scan.reach.blocks[chosen]
    for site, first, count, size in _groups(blocks["site"], blocks["size"]):
        finding = blank_finding(image, kind, count, size)
        finding.probable |= scan.reach.probable
        finding.address, finding.block_size = address, block_size = blocks[first].tolist()[:2]
        if contents:
            finding.contents = image.memory.read(address, min(block_size, _CONTENT_BYTES)).hex()
        yield Draft(finding, allocated=site)


def _groups(keys: NDArray[np.uint64], sizes: NDArray[np.uint64]) -> list[tuple[int, int, int, int]]:
    """Each key with its first place, its count and its bytes; the largest first."""
    distinct, first, places, counts = np.unique(keys, True, True, True)
    totals = np.bincount(places, sizes).astype(np.int64)
    columns = (column[np.argsort(-totals)].tolist() for column in (distinct, first, counts, totals))
    return list(zip(*columns, strict=True))


def _is_runtimes(image: Image, site: int) -> bool:
    locations = from_allocators_caller(image.stacks[site]).locations
    return bool(locations) and is_runtime(locations[0]) and not opens_a_stream(locations)


def _is_runtimes_root(image: Image, scan: Scan, root: int) -> bool:
    """Its globals, or its thread-local storage. A static program's globals are all in one."""
    if module := image.modules.find(root):
        return image.loader is None or is_runtime(Location(module.elf, root - module.bias))
    holder = _describe_root(image, scan, root)
    return holder is None or holder.root == "memory"


def _describe_root(image: Image, scan: Scan, root: int) -> Holder | None:
    if root == PINNED:
        return None
    if root & 7 == REGISTER:
        return Holder("register", f"thread {root >> 3}")
    if module := image.modules.find(root):
        unnamed = f"{module.elf.path}+{root - module.bias:#x}"
        return Holder("global", variable_at(module, root) or unnamed)
    for start, end, thread in scan.stacks:
        if start <= root < end:
            return Holder("stack", f"thread {thread}")
    mapping = scan.mappings[bisect_right(scan.mappings, root, key=lambda each: each.start) - 1]
    return Holder("memory", mapping.path or f"the mapping at {mapping.start:#x}")
