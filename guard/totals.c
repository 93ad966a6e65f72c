/* Serial numbers, and live and peak bytes. A shard settles with the shared totals only now and
 * then. That is exact as long as threads do not meet in the guard, and always once it matters. */
#include "guard.h"

enum { SERIAL_BATCH = 256, UNSETTLED_BYTES = 64 << 10 };

static void settle(struct shard *shard) {
    ADD(guard.live, shard->live);
    ADD(guard.padded, shard->padded);
    shard->live = shard->padded = 0;
}

struct calls count_calls(void) {
    struct calls calls = {0, 0};
    for (u32 index = 0; index <= guard.writer.last_lane; index++) {
        calls.allocations += guard.shards[index].allocations;
        calls.frees += guard.shards[index].frees;
    }
    return calls;
}

/* Makes the totals exact, from now on. All lanes must be held. */
void settle_totals(void) {
    for (u32 index = 0; index <= guard.writer.last_lane; index++) {
        struct shard *shard = &guard.shards[index];
        settle(shard);
        if (shard->last_serial == guard.serials)
            guard.serials = shard->serial;
        shard->last_serial = shard->serial = 0;
    }
    STORE(guard.exact, true);
}

static __attribute__((noinline)) void check_limits(struct call *call, u64 size, u64 serial) {
    settle(call->shard);
    u64 limit = guard.settings.heap_limit, live = LOAD(guard.live);
    /* One finding each time the limit is crossed, not one for each allocation above it. */
    if (limit && live > limit && (live - size <= limit || !guard.over_limit)) {
        guard.over_limit = true;
        report_limit(call, FAULT_HEAP_LIMIT, size, limit);
    }
    if (serial == guard.settings.halt_at)
        thread.halt_serial = serial, thread.has_news = true;
}

/* Returns the block's serial number. */
FAST u64 count_allocation(struct call *call, const struct block *block) {
    struct shard *shard = call->shard;
    if (UNLIKELY(shard->serial == shard->last_serial)) {
        u64 batch = guard.exact ? 1 : SERIAL_BATCH;
        shard->serial = ADD(guard.serials, batch);
        shard->last_serial = shard->serial + batch;
    }
    shard->serial++;
    shard->allocations++;
    shard->live += block->end - block->start;
    shard->padded += block->rear - block->front;
    if (UNLIKELY(guard.exact))
        check_limits(call, block->end - block->start, shard->serial);
    else if (UNLIKELY(shard->padded > UNSETTLED_BYTES))
        settle(shard);
    if (guard.live + shard->live > guard.peak)
        guard.peak = guard.live + shard->live;
    if (guard.padded + shard->padded > guard.padded_peak)
        guard.padded_peak = guard.padded + shard->padded;
    return shard->serial;
}

FAST void count_free(struct call *call, const struct block *block) {
    struct shard *shard = call->shard;
    shard->frees++;
    shard->live -= block->end - block->start;
    shard->padded -= block->rear - block->front;
    if (UNLIKELY(guard.exact || shard->padded < -UNSETTLED_BYTES))
        settle(shard);
}
