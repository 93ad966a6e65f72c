/* Checked reads of the process's own memory, for the stack walk. */
#ifndef MEMTRACE_RECORDER_MEMORY_H
#define MEMTRACE_RECORDER_MEMORY_H

#include "system.h"

/* The includer defines this: the end of the readable memory that starts at `address`, or 0. With
 * nothing better at hand, ask page_is_readable and return the end of the page. */
static u64 recorder_readable_end(void *context, u64 address);

struct walk_memory {
    void *context;
    u64 start, bytes;   /* known to be readable */
    u64 last, previous; /* the addresses of the latest two reads */
};

/* Aligned words only, so that none straddles the end of a mapping. */
HOT int walk_read(struct walk_memory *memory, u64 address, u64 *word) {
    if (UNLIKELY(address % 8))
        return 0;
    if (UNLIKELY(address - memory->start >= memory->bytes)) {
        u64 end = recorder_readable_end(memory->context, address);
        if (!end)
            return 0;
        memory->start = address & -(u64)PAGE;
        memory->bytes = end - memory->start;
    }
    memory->previous = memory->last;
    memory->last = address;
    *word = *(const u64 *)address;
    return 1;
}

#include "../../bpf/walk.h"

#endif
