"""Leaves out of a scan the memory that can hold no pointer that counts."""

import numpy as np

from memtrace.analysis.reachability import Blocks, Ranges, as_ranges, extents, lie_in, merged
from memtrace.process.mappings import Mapping

_PIECE = np.uint64(64 * 1024)  # skipping less would cost more than reading it


def trimmed(mappings: list[Mapping], dead: Ranges, blocks: Blocks) -> list[Mapping]:
    """`dead` is whole pages whose words count only where they lie in a live block."""
    dead = merged(dead)
    # Of the blocks that start in one piece, the last reaches furthest.
    piece = blocks["address"] // _PIECE
    last = np.flatnonzero(np.append(piece[:-1] != piece[1:], True)[: len(blocks)])
    live = merged(extents(blocks[last]) // _PIECE * _PIECE + np.array([0, _PIECE], np.uint64))
    places = as_ranges(mapping[:2] for mapping in mappings)
    edges = np.sort(np.concatenate([dead, live, places]), axis=None)  # np.unique imports much
    starts, ends = edges[:-1], edges[1:]
    wanted = lie_in(starts, places) & (~lie_in(starts, dead) | lie_in(starts, live))
    wanted &= starts < ends
    owners = np.searchsorted(places[:, 1], starts, "right")
    pieces: list[Mapping] = []
    for index in np.flatnonzero(wanted).tolist():
        mapping = mappings[owners[index]]
        if mapping.permissions[3] == "s":  # read through its file, and so as a whole
            pieces += [mapping] * (pieces[-1:] != [mapping])
        else:
            pieces.append(mapping._replace(start=int(starts[index]), end=int(ends[index])))
    return pieces
