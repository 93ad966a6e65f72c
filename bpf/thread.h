/* What BPF remembers of each thread. */
#ifndef MEMTRACE_THREAD_H
#define MEMTRACE_THREAD_H

#include "stack.h"

enum { MOST_NESTED_CALLS = 4 };

/* An allocator call that has not returned yet. */
struct call {
    struct frame caller;
    u64 probe; /* the cookie of its entry probe */
    u64 size, old_block, result_address;
    u64 inner_block; /* what a call inside it has already recorded */
};

struct thread {
    u32 slot, depth;
    struct call calls[MOST_NESTED_CALLS];
    struct walker walker;
};

_Static_assert(sizeof(struct thread) <= THREAD_BYTES, "layout.py must allow for a thread's state");

/* `ids` is from bpf_get_current_pid_tgid. */
INLINE struct thread *known_thread(u64 ids) {
    struct thread *thread = bpf_map_lookup_elem(MAP(THREADS), &ids);
    if (thread)
        forget_reads(&thread->walker.memory);
    return thread;
}

INLINE struct thread *this_thread(u64 ids) {
    struct thread *thread = known_thread(ids);
    if (thread)
        return thread;
    void *blank = element(MAP(BLANK_THREAD), 0);
    if (blank)
        bpf_map_update_elem(MAP(THREADS), &ids, blank, BPF_NOEXIST);
    return known_thread(ids);
}

#endif
