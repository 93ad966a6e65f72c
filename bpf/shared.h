/* The maps, and the records that memtrace/capture/probes/layout.py describes to Python. */
#ifndef MEMTRACE_SHARED_H
#define MEMTRACE_SHARED_H

#include "event.h"

#define INLINE static inline __attribute__((always_inline))

/* Python makes the maps and puts their descriptors in place of these numbers. */
enum map { EVENTS = 1, STACKS, SLOTS, THREADS, BLANK_THREAD, RULES, SENT_STACKS };
#define MAP(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_MAP_FD, name))

INLINE void *element(void *array, u32 index) {
    return bpf_map_lookup_elem(array, &index);
}

enum slot_flag {
    SLOT_ENABLED = 1,
    SLOT_PATIENT = 2,     /* hold a thread rather than lose an event or a frame */
    SLOT_HOLDS_FREES = 4, /* so that a debugger can take over at a bad one */
};

/* One for each traced process. */
struct slot {
    u64 seed;         /* names its layout of libraries */
    u64 lost;         /* events that the ring had no room for */
    u64 lost_told;    /* how many of those an EVENT_LOSS has announced */
    u64 loader_state; /* the address of r_debug.r_state, or 0 */
    u32 process;      /* as the kernel numbers it; set by its first event */
    u16 flags;
    u16 generation; /* probes of another generation are being replaced */
};

enum record_type { RECORD_STACK, RECORD_CUT_STACK, RECORD_UNFINISHED_STACK, RECORD_PAGE };

struct record_head {
    u64 id;
    u16 type, slot, function, count;
};

enum { PAGE_BYTES = 4096, SENT_STACK_BITS = 18, SIGNAL_HOLD = 23 };

/* BPF cannot block, so the thread stops on a signal, which the keeper swallows. */
INLINE void hold_thread(void) {
    bpf_send_signal_thread(SIGNAL_HOLD);
}

INLINE int ring_is_fuller_than(void *ring, u64 sixteenths) {
    return bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) * 16 >
           bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) * sixteenths;
}

/* A loss is announced before any later event, since that one could be misjudged without it. */
INLINE void send_event(struct slot *slot, struct event *event) {
    u64 lost = slot->lost;
    if (lost != slot->lost_told) {
        struct event loss = {.size = lost, .kind = EVENT_LOSS, .detail = event->detail};
        if (bpf_ringbuf_output(MAP(EVENTS), &loss, sizeof loss, BPF_RB_NO_WAKEUP))
            goto lose;
        slot->lost_told = lost;
    }
    event->time = bpf_ktime_get_ns();
    if (bpf_ringbuf_output(MAP(EVENTS), event, sizeof *event, BPF_RB_NO_WAKEUP))
        goto lose;
    if (slot->flags & SLOT_PATIENT && ring_is_fuller_than(MAP(EVENTS), 2))
        hold_thread();
    return;
lose:
    __sync_fetch_and_add(&slot->lost, 1);
}

#endif
