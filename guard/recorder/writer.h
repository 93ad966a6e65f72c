/* Writes events into the shared ring, with no libc, thread storage or blocking lock.
 *
 * A thread claims any free lane, writes, and releases it. A signal handler that interrupts a write
 * finds that lane taken and uses another. A slot counts only once the head has moved past it, so
 * a thread that dies in mid-event costs one lane and nothing else.
 *
 * Keep the struct writer in MADV_WIPEONFORK memory: all zeros is a writer with free lanes and no
 * ring, which is what a forked child needs. Nothing read from the ring is used as an address. */
#ifndef MEMTRACE_RECORDER_WRITER_H
#define MEMTRACE_RECORDER_WRITER_H

#include "ring.h"

enum {
    CLOCK_TICKS = 1 << 20, /* a lane tells the time about this often */
    STAMP_EVERY = 32,
    PREAMBLE_SLOTS = 2, /* a clock note and a loss may precede any write */
    NAP_MICROSECONDS = 200,
    PATIENCE_NAPS = 20000, /* without a heartbeat; naps, since both sides may be suspended */
};

struct lane {
    _Alignas(128) u32 owner; /* the claiming thread's id */
    u32 index;
    u64 head, limit, mask;
    struct event *slots;
    struct ring_lane *shared;
    u64 stamp, clock_ticks, loss_seen;
};

struct writer_options {
    u64 longest_lane;
    u32 reader;       /* its pid, or 0 */
    bool waits;       /* for room while the reader is alive; otherwise drop and count */
    bool ticks_agree; /* between processors; otherwise stamps come from a shared counter */
};

struct writer {
    struct ring *ring;
    struct writer_options options;
    u32 last_lane;      /* the highest that was ever claimed */
    u64 loss;           /* odd from a dropped event until some lane announces it */
    u64 last_heartbeat; /* plus one, at which a wait was given up */
    _Alignas(128) u64 counter;
    struct lane lanes[RING_LANES];
};

/* `ring` is a zeroed mapping of ring_bytes(options.longest_lane). */
COLD void writer_open(struct writer *writer, struct ring *ring, struct writer_options options) {
    struct event *slots = (struct event *)((char *)ring + RING_HEADER_BYTES);
    for (u32 index = 0; index < RING_LANES; index++) {
        struct lane *lane = &writer->lanes[index];
        lane->mask = ring_lane_slots(options.longest_lane, index) - 1;
        lane->slots = slots;
        lane->shared = &ring->lanes[index];
        slots += lane->mask + 1;
    }
    writer->options = options;
    ring->magic = RING_MAGIC;
    STORE(writer->ring, ring);
}

HOT bool lane_claim(struct lane *lane, u32 thread) {
    return !LOAD(lane->owner) && REPLACE(lane->owner, 0, thread);
}

HOT void lane_release(struct lane *lane) {
    STORE(lane->owner, 0);
}

/* Readies a claimed lane for writing. */
COLD struct lane *lane_enlist(struct writer *writer, u32 index) {
    writer->lanes[index].index = index;
    for (u32 last; (last = LOAD(writer->last_lane)) < index;)
        REPLACE(writer->last_lane, last, index);
    return &writer->lanes[index];
}

/* Returns the first free lane, or NULL. To keep threads apart, first try lane_claim on the lane
 * that this function gave the thread last time. */
COLD struct lane *writer_claim(struct writer *writer, u32 thread) {
    for (u32 index = 0; index < RING_LANES; index++)
        if (lane_claim(&writer->lanes[index], thread))
            return lane_enlist(writer, index);
    return NULL;
}

/* Counts an event as lost. `lane` need not be claimed. */
HOT void writer_drop(struct writer *writer, struct lane *lane) {
    if (!LOAD(writer->ring))
        return;
    if (!(LOAD(writer->loss) & 1))
        __atomic_fetch_or(&writer->loss, 1, __ATOMIC_SEQ_CST);
    ADD(lane->shared->dropped, 1);
}

/* Waits until at most `unread` slots of the lane are unread. False if the reader seems gone. */
COLD bool writer_await(struct writer *writer, struct lane *lane, u64 unread) {
    struct ring *ring = LOAD(writer->ring);
    if (!ring)
        return false;
    u64 heartbeat = LOAD(ring->heartbeat);
    for (u32 naps = 1; lane->head - LOAD(lane->shared->tail) > unread; naps++) {
        if (!writer->options.waits || LOAD(ring->closed) || writer->last_heartbeat == heartbeat + 1)
            return false;
        u32 reader = writer->options.reader;
        bool dead = reader && naps % 512 == 0 && has_exited(reader);
        if (dead || naps > PATIENCE_NAPS)
            writer->last_heartbeat = heartbeat + 1;
        STORE(lane->shared->head, lane->head); /* in case the program overwrote it */
        sleep_microseconds(NAP_MICROSECONDS);
        if (heartbeat != LOAD(ring->heartbeat))
            heartbeat = LOAD(ring->heartbeat), naps = 0;
    }
    return true;
}

COLD bool writer_make_room(struct writer *writer, struct lane *lane, u64 slots) {
    if (!writer_await(writer, lane, lane->mask + 1 - slots)) {
        writer_drop(writer, lane);
        return false;
    }
    u64 unread = lane->head - LOAD(lane->shared->tail);
    lane->limit = lane->head + (unread <= lane->mask ? lane->mask + 1 - unread : 0);
    return true;
}

/* False means that the write has been counted as lost. Writes call this themselves; call it
 * beforehand to spare the stack walk for an event that has no room. */
HOT bool writer_reserve(struct writer *writer, struct lane *lane, u64 slots) {
    slots += PREAMBLE_SLOTS;
    return LIKELY(lane->head + slots <= lane->limit) || writer_make_room(writer, lane, slots);
}

HOT void lane_put(struct lane *lane, u8 kind, u8 family, u64 address, u64 size, u64 stack) {
    u64 head = lane->head, stamp = lane->stamp;
    u64 rest = lane->owner | (u64)kind << 32 | (u64)family << 40;
    volatile u64 *words = (u64 *)&lane->slots[head & lane->mask];
    words[0] = stamp;
    words[1] = address;
    words[2] = size;
    words[3] = stack;
    words[4] = rest | (u64)ring_checksum(head, stamp, address, size, stack, rest) << 48;
    __builtin_prefetch((const char *)words + 512, 1);
    lane->head = head + 1;
}

/* Every lane announces a loss before its own next event, because the reader may get to see that
 * event before another lane's announcement. The announcement must be stamped after the loss. */
HOT bool lane_notices_loss(struct writer *writer, struct lane *lane) {
    u64 loss = LOAD(writer->loss);
    if (LIKELY(loss == lane->loss_seen))
        return false;
    if (loss & 1)
        REPLACE(writer->loss, loss, loss + 1);
    lane->loss_seen = (loss + 1) & ~1ull;
    return true;
}

/* While only one lane is in use, it is the order, and most heap events do without a new stamp. */
HOT void lane_stamp(struct writer *writer, struct lane *lane, bool needs_time) {
    bool lost = lane_notices_loss(writer, lane);
    if (LIKELY(!needs_time && !lost && lane->head % STAMP_EVERY && !LOAD(writer->last_lane)))
        return;
    u64 now = LOAD(writer->last_lane) ? ordered_ticks() : ticks();
    u64 stamp = LIKELY(writer->options.ticks_agree) ? now : ADD(writer->counter, 1) + 1;
    if (stamp > lane->stamp)
        lane->stamp = stamp;
    if (UNLIKELY(now - lane->clock_ticks > CLOCK_TICKS)) {
        lane->clock_ticks = now;
        lane_put(lane, NOTE_CLOCK, 0, monotonic_ns(), 0, 0);
    }
    if (UNLIKELY(lost))
        lane_put(lane, EVENT_LOSS, 0, 0, 0, 0);
}

/* Write a free before the block is released, and an allocation before it is handed out. */
HOT void writer_event(struct writer *writer, struct lane *lane, u8 kind, u8 family, u64 address,
                      u64 size, u32 stack_number) {
    if (!writer_reserve(writer, lane, 1))
        return;
    lane_stamp(writer, lane, family >= FAMILY_DESCRIPTOR);
    lane_put(lane, kind, family, address, size, stack_number);
    STORE(lane->shared->head, lane->head);
}

/* `bytes` is at most NOTE_MAX_BYTES. */
COLD bool writer_note(struct writer *writer, struct lane *lane, u8 kind, u64 first, u64 second,
                      const void *payload, u64 bytes) {
    if (!writer_reserve(writer, lane, 3 + bytes / sizeof(struct event)))
        return false;
    lane_stamp(writer, lane, true);
    lane_put(lane, kind, 0, first, bytes, second);
    for (const char *from = payload; bytes;) {
        char *to = (char *)&lane->slots[lane->head++ & lane->mask];
        if (bytes >= sizeof(struct event)) {
            __builtin_memcpy(to, from, sizeof(struct event));
            from += sizeof(struct event), bytes -= sizeof(struct event);
            continue;
        }
        for (; bytes; bytes--)
            *(volatile char *)to++ = *from++; /* volatile, or this becomes a call of memcpy */
    }
    lane->slots[lane->head++ & lane->mask].time = lane->stamp; /* a lane ends with a stamp */
    STORE(lane->shared->head, lane->head);
    return true;
}

#endif
