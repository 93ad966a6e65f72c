/* The guard's heap. Blocks lie in slots of equal size, in spans. What is known of a block is kept
 * in a record far from it, out of the reach of an overflow.
 * memtrace/capture/guard/heap.py reads these structures from outside. */
#ifndef MEMTRACE_GUARD_HEAP_H
#define MEMTRACE_GUARD_HEAP_H

#include "recorder/system.h"

enum {
    ALIGNMENT = 16,
    GRANULE_BITS = 16, /* spans start and end on multiples of this */
    GRANULE = 1 << GRANULE_BITS,
    LARGEST_SLOT = 1 << 20, /* a larger block gets a mapping, and a span, of its own */
    PLAIN_CLASSES = 77,
    CLASSES = PLAIN_CLASSES + 45, /* the fenced ones follow */
    HUGE_CLASS = CLASSES,
};

#define LARGEST_BLOCK (1ull << 43)

enum block_state { BLOCK_NONE, BLOCK_LIVE, BLOCK_CHANGING, BLOCK_FREED };

struct record {
    u64 place; /* the size, shifted left by 20, and the block's offset in its slot, in 16 bytes */
    u32 allocated;
    u8 state;
    u8 family;
    u8 reported; /* its damage has been explained */
    u8 seal;     /* a checksum of the fields that never change */
    union {
        struct {
            u64 serial;
            u32 thread, thread_serial;
        };
        struct {
            u64 freed_at;
            u32 freed;
        };
    };
};

/* A fenced slot begins with a guard page, and one more follows the span's last slot. */
struct span {
    struct span *self; /* shows whether the span was overwritten */
    struct span *next;
    u64 base, slot_bytes, reciprocal;
    u32 slots;
    u8 class;
    bool fenced;
    u16 forks;                  /* how many lay behind the process when it last used the span */
    u64 mapping, mapping_bytes; /* of a huge block */
    _Alignas(64) struct span *next_queued;
    u64 queued_at;
    u32 freed; /* slots that no sweep has taken; roughly, since threads count without a lock */
    bool held; /* by a shard, in its queue or for its sweep */
    _Alignas(64) struct record records[];
};

/* Redzones are [front, start) and [end, rear). */
struct block {
    struct span *span;
    struct record *record;
    u64 slot, front, start, end, rear;
};

/* Spans of one size with freed slots in them, oldest first, and the one that is being swept. */
struct queue {
    struct span *swept;
    u64 next_slot;
    struct span *head, *tail;
    struct span *emptied; /* spans whose pages were given back */
};

/* The part of the heap that goes with one lane of the ring, and is locked with it. */
struct shard {
    _Alignas(128) u64 allocations;
    u64 frees;
    long live, padded; /* not yet added to the totals */
    u64 serial, last_serial;
    u64 freed_bytes; /* not yet added to the clock */
    u32 huge_waiting, class_to_tidy;
    u64 random;
    struct queue queues[CLASSES + 1];
};

HOT u64 round_up(u64 value, u64 unit) {
    return (value + unit - 1) & -unit;
}

/* Steps of 16 up to 512, then four for each doubling. */
HOT u32 class_for(u64 bytes) {
    if (LIKELY(bytes <= 512))
        return (bytes + 15) / 16;
    u32 shift = 61 - __builtin_clzll(bytes - 1);
    return 1 + shift * 4 + ((bytes - 1) >> shift);
}

HOT u64 class_bytes(u32 class) {
    return class <= 32 ? class * 16 : (u64)((class - 1) % 4 + 5) << ((class - 1) / 4 - 1);
}

HOT u8 record_seal(const struct record *record) {
    u64 sum = record->place + record->allocated * 3ull + record->family + (u64)record;
    return sum * 0x9e3779b97f4a7c15ull >> 56;
}

HOT u64 record_size(const struct record *record) {
    return record->place >> 20;
}

typedef u64 chunk __attribute__((vector_size(16), aligned(1), may_alias));

HOT chunk chunk_of(u8 byte) {
    u64 word = byte * 0x0101010101010101ull;
    return (chunk){word, word};
}

void paint_any(u64 from, u64 to, u8 byte);
u64 first_other(u64 from, u64 to, u8 byte);

/* The ranges are mostly short, where a call of memset or memcmp would cost more than the work. */
HOT void paint(u64 from, u64 to, u8 byte) {
    if (UNLIKELY(to - from - 16 > 256))
        return paint_any(from, to, byte);
    for (u64 at = from; at < to - 16; at += 16)
        *(chunk *)at = chunk_of(byte);
    *(chunk *)(to - 16) = chunk_of(byte);
}

HOT bool is_painted(u64 from, u64 to, u8 byte) {
    if (UNLIKELY(to - from - 16 > 256))
        return first_other(from, to, byte) == to;
    chunk changes = *(chunk *)(to - 16) ^ chunk_of(byte);
    for (u64 at = from; at < to - 16; at += 16)
        changes |= *(chunk *)at ^ chunk_of(byte);
    return !(changes[0] | changes[1]);
}

#endif
