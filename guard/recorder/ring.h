/* The layout of the shared ring. memtrace/capture/ring/layout.py is its twin.
 *
 * A header is followed by lanes, each a queue of 40-byte slots with one writer at a time. A slot
 * is an event, a note, or part of a note's payload. In the ring, `time` is a stamp that orders the
 * lanes against each other, and `detail` is a checksum. */
#ifndef MEMTRACE_RECORDER_RING_H
#define MEMTRACE_RECORDER_RING_H

#include "system.h"

#define RING_MAGIC 0x31676e6972746d6dull

enum { RING_LANES = 64, RING_HEADER_BYTES = 3 * PAGE, NOTE_MAX_BYTES = 4400 };

/* A note has two values, in `address` and `stack`, and `size` bytes of payload. */
enum note_kind {
    NOTE_CLOCK = 64, /* CLOCK_MONOTONIC in nanoseconds: the time of the events that follow */
    NOTE_STACK,      /* tag * 2 + cut, the stack's number; the return addresses */
    NOTE_OWN = 80,   /* kinds from here on belong to the includer */
};

struct ring_lane {
    _Alignas(64) u64 head; /* slots written */
    u64 dropped;           /* events that found no room */
    _Alignas(64) u64 tail; /* slots that the reader is done with */
};

struct ring {
    u64 magic;
    u64 heartbeat; /* changes while the reader is alive */
    u64 closed;    /* the reader reads no more */
    u64 includers; /* for the includer and its reader to use */
    _Alignas(128) struct ring_lane lanes[RING_LANES];
};

/* Writers prefer the first lanes, so those are the longest. `longest` is a power of two. */
HOT u64 ring_lane_slots(u64 longest, u32 lane) {
    return lane < 2 ? longest : lane < 8 ? longest / 4 : longest / 32;
}

HOT u64 ring_bytes(u64 longest) {
    return RING_HEADER_BYTES + longest * 21 / 4 * sizeof(struct event);
}

/* It covers the position, so that a slot left from an earlier round does not pass. */
HOT u16 ring_checksum(u64 position, u64 stamp, u64 address, u64 size, u64 stack, u64 rest) {
    u64 sum = position + stamp + address * 3 + size * 5 + stack * 9 + rest * 17 + 1;
    return sum * 0x9e3779b97f4a7c15ull >> 48;
}

#endif
