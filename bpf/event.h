/* The event that every source writes. memtrace/analysis/events.py holds its numpy twin. */
#ifndef MEMTRACE_EVENT_H
#define MEMTRACE_EVENT_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum event_kind {
    EVENT_ALLOCATE = 1,  /* written after the block is obtained */
    EVENT_FREE,          /* written before the block is released */
    EVENT_RESIZE_BEGIN,  /* realloc was entered: the old block counts as freed */
    EVENT_RESIZE_END,    /* realloc returned this block, or address 0 if it only freed */
    EVENT_RESIZE_FAILED, /* the old block is alive after all */
    EVENT_LOSS,          /* `size` events are missing before this one */
    EVENT_LIBRARIES,     /* the loader changed the list of libraries */
};

enum family {
    FAMILY_MALLOC,
    FAMILY_NEW,
    FAMILY_NEW_ARRAY,
    FAMILY_DESCRIPTOR,
    FAMILY_POOL,    /* a program's own allocator, which may carve up malloc's blocks */
    FAMILY_MAPPING, /* mmap */
};

/* A sampled block's weight follows from its size and the sampling interval. */
struct event {
    u64 time;
    u64 address;
    u64 size;
    u64 stack; /* the source's own id; its reader swaps that for a site number */
    u32 thread;
    u8 kind;
    u8 family;
    u16 detail; /* the source's own */
};

#endif
