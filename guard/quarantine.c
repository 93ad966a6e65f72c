/* The quarantine. A span in which enough slots have been freed waits in a queue until they have
 * served their time, which is counted in bytes freed since. Then it is swept for new blocks. */
#include <sys/mman.h>

#include "guard.h"

enum {
    SHARE_WORTH_A_SWEEP = 8, /* one slot in so many */
    CLOCK_STEP = 32 << 10,
    IDLE_BYTES = 8 << 20,
};

HOT long age_of(const struct shard *shard, u64 moment) {
    return guard.freed_clock + shard->freed_bytes - moment;
}

static __attribute__((noinline)) void enqueue(struct shard *shard, struct span *span) {
    if (!REPLACE(span->held, false, true))
        return;
    struct queue *queue = &shard->queues[span->class];
    span->queued_at = age_of(shard, 0);
    span->next_queued = NULL;
    STORE(*(queue->head ? &queue->tail->next_queued : &queue->head), span);
    queue->tail = span;
}

HOT void enqueue_if_worthwhile(struct shard *shard, struct span *span) {
    if (UNLIKELY(span->freed > span->slots / SHARE_WORTH_A_SWEEP && !span->held))
        enqueue(shard, span);
}

/* The extra quarter is for the slots that were freed soon after the span joined its queue. */
static bool is_ripe(const struct shard *shard, const struct span *span) {
    return span && age_of(shard, span->queued_at) > (long)guard.settings.quarantine / 4 * 5;
}

static struct span *dequeue(struct call *call, struct queue *queue) {
    struct span *span = queue->head;
    if (span && span->self != span) {
        report_at(call, FAULT_RECORDS, (u64)span);
        return queue->head = NULL;
    }
    queue->head = span ? span->next_queued : NULL;
    return span;
}

/* Memory that one thread allocates and another frees would otherwise never come back. */
static struct span *steal(struct call *call, u32 class) {
    struct span *span = NULL;
    for (u32 index = 0; index <= guard.writer.last_lane && !span; index++) {
        struct queue *queue = &guard.shards[index].queues[class];
        struct lane *lane = &guard.writer.lanes[index];
        if (is_ripe(call->shard, LOAD(queue->head)) && lane_claim(lane, thread.id)) {
            span = dequeue(call, queue);
            lane_release(lane);
        }
    }
    return span;
}

FAST bool has_served_its_time(const struct shard *shard, const struct record *record) {
    return age_of(shard, record->freed_at) >= (long)guard.settings.quarantine;
}

static bool is_unused(const struct shard *shard, const struct span *span) {
    for (const struct record *record = span->records; record < span->records + span->slots;
         record++)
        if (LOAD(record->state) != BLOCK_FREED || !has_served_its_time(shard, record))
            return false;
    return true;
}

static void check_freed(struct call *call, struct span *span, u32 index) {
    struct block block;
    if (block_in(span, index, &block) && !block_is_intact(&block, BLOCK_FREED))
        report_damage(call, block.slot);
}

/* Returns the bytes given back. Slots in a queued span go to nobody else, so they stay freed. */
static u64 empty_oldest(struct call *call, struct queue *queue) {
    struct span *span = dequeue(call, queue);
    if (!span)
        return 0;
    if (!is_unused(call->shard, span)) {
        STORE(span->held, false);
        return enqueue(call->shard, span), 0;
    }
    for (u32 index = 0; index < span->slots; index++)
        check_freed(call, span, index);
    for (u32 index = 0; index < span->slots; index++)
        STORE(span->records[index].state, BLOCK_NONE);
    u64 bytes = span->slots * span->slot_bytes;
    system_call(__NR_madvise, span->base, bytes, MADV_DONTNEED, 0);
    span->next_queued = queue->emptied;
    queue->emptied = span;
    return bytes;
}

/* The heap is about to grow, so give back as much from sizes that have gone out of use. */
static void tidy(struct call *call, long bytes) {
    struct shard *shard = call->shard;
    for (u32 tries = 0; tries < PLAIN_CLASSES && bytes > 0; tries++) {
        struct queue *queue = &shard->queues[shard->class_to_tidy];
        bool is_idle = queue->head && age_of(shard, queue->head->queued_at) >
                                          2 * (long)guard.settings.quarantine + IDLE_BYTES;
        u64 given = is_idle ? empty_oldest(call, queue) : 0;
        bytes -= given;
        if (!given)
            shard->class_to_tidy = (shard->class_to_tidy + 1) % PLAIN_CLASSES;
    }
}

static struct span *unused_span(struct call *call, u32 class) {
    struct queue *queue = &call->shard->queues[class];
    struct span *span =
        queue->emptied && queue->emptied->self == queue->emptied ? queue->emptied : NULL;
    queue->emptied = span ? span->next_queued : NULL;
    if ((span = span ?: span_create(class)))
        tidy(call, span->slots * span->slot_bytes);
    return span;
}

__attribute__((noinline)) bool begin_sweep(struct call *call, u32 class) {
    struct queue *queue = &call->shard->queues[class];
    struct span *span = queue->swept;
    if (span && span->self == span) {
        STORE(span->held, false);
        enqueue_if_worthwhile(call->shard, span);
    }
    span = is_ripe(call->shard, queue->head) ? dequeue(call, queue) : steal(call, class);
    queue->swept = span = span ?: unused_span(call, class);
    queue->next_slot = 0;
    if (span)
        span->held = true, span->freed = 0;
    return span;
}

bool unmap_oldest_huge(struct call *call) {
    struct span *span = dequeue(call, &call->shard->queues[HUGE_CLASS]);
    if (!span)
        return call->shard->huge_waiting = 0, false;
    check_freed(call, span, 0);
    call->shard->huge_waiting--;
    span_destroy_huge(span);
    return true;
}

FAST void quarantine(struct call *call, const struct block *block, u64 weight) {
    struct shard *shard = call->shard;
    shard->freed_bytes += weight;
    if (UNLIKELY(shard->freed_bytes > CLOCK_STEP)) {
        ADD(guard.freed_clock, shard->freed_bytes);
        shard->freed_bytes = 0;
    }
    block->record->freed = call->stack;
    block->record->freed_at = age_of(shard, 0);
    STORE(block->record->state, BLOCK_FREED);
    block->span->freed++;
    enqueue_if_worthwhile(shard, block->span);
}
