#ifndef MEMTRACE_GUARD_CENSUS_H
#define MEMTRACE_GUARD_CENSUS_H

#include "guard.h"

#define COUNTED(number) (number), (number) == 1 ? "" : "s"

/* A block, or after census_group the first of several. */
struct counted {
    struct record record;
    u64 key, start, count, bytes;
};

struct census {
    u64 after_serial; /* which blocks to take */
    u32 only_thread;
    struct counted *blocks;
    u64 count, room;
    struct calls calls;
};

void census_take(struct census *census);
void census_sort(struct census *census, u64 (*key)(const struct counted *));
void census_group(struct census *census, u64 (*key)(const struct counted *));
void census_discard(struct census *census);

#endif
