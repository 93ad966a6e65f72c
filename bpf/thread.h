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

INLINE struct thread *known_thread(void) {
    u64 key = bpf_get_current_pid_tgid();
    return bpf_map_lookup_elem(MAP(THREADS), &key);
}

INLINE struct thread *this_thread(void) {
    struct thread *thread = known_thread();
    if (thread)
        return thread;
    u64 key = bpf_get_current_pid_tgid();
    void *blank = element(MAP(BLANK_THREAD), 0);
    if (blank)
        bpf_map_update_elem(MAP(THREADS), &key, blank, BPF_NOEXIST);
    return known_thread();
}

#endif
