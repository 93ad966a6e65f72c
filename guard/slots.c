/* Finds a slot for a new block, and keeps freed slots in quarantine. A freed block is checked when
 * its slot is used again, which brings it into the cache once instead of twice. */
#include <sys/mman.h>

#include "guard.h"

enum { MOST_STOLEN = 2048, HUGE_BLOCKS_KEPT = 8, LEAST_FENCED_WEIGHT = 512 };

HOT bool has_served_its_time(const struct shard *shard, const struct record *record) {
    u64 age = (u32)(shard->freed_clock - record->freed_at);
    return age * ALIGNMENT * (guard.writer.last_lane + 1) >= guard.settings.quarantine;
}

HOT bool is_queued(u64 slot, u32 class, struct block *block) {
    return block_at(slot, block) && block->record->state == BLOCK_FREED &&
           block->span->class == class;
}

static __attribute__((noinline)) void abandon_queue(struct call *call, struct queue *queue) {
    report(call, (struct fault){.kind = FAULT_RECORDS, .address = queue->head}, NULL);
    queue->head = 0;
}

HOT bool dequeue(struct call *call, u32 class, bool at_once, struct block *block) {
    struct queue *queue = &call->shard->queues[class];
    if (!queue->head)
        return false;
    if (UNLIKELY(!is_queued(queue->head, class, block)))
        return abandon_queue(call, queue), false;
    if (!at_once && !has_served_its_time(call->shard, block->record))
        return false;
    block_prefetch(queue->head = block->record->next);
    if (UNLIKELY(!block_is_intact(block, BLOCK_FREED)))
        report_damage(call, COPY(block));
    return true;
}

/* Memory that one thread allocates and another frees would otherwise never come back. */
static void steal(struct call *call, struct shard *victim, u32 class) {
    struct queue *from = &victim->queues[class], *to = &call->shard->queues[class];
    struct record *last = NULL;
    struct block block;
    u64 first = from->head;
    for (u32 count = 0; count < MOST_STOLEN && is_queued(from->head, class, &block) &&
                        has_served_its_time(victim, block.record);
         count++) {
        last = block.record;
        last->freed_at = call->shard->freed_clock - (1u << 31);
        from->head = last->next;
    }
    if (!last)
        return;
    last->next = to->head;
    if (!to->head)
        to->tail = last;
    to->head = first;
}

static bool steal_from_any(struct call *call, u32 class, struct block *block) {
    for (u32 index = 0; index <= guard.writer.last_lane; index++) {
        struct shard *victim = &guard.shards[index];
        struct lane *lane = &guard.writer.lanes[index];
        if (!is_queued(LOAD(victim->queues[class].head), class, block) ||
            !has_served_its_time(victim, block->record) || !lane_claim(lane, thread.id))
            continue;
        steal(call, victim, class);
        lane_release(lane);
        if (dequeue(call, class, false, block))
            return true;
    }
    return false;
}

static __attribute__((noinline)) bool take_unused(struct call *call, u32 class,
                                                  struct block *block) {
    struct queue *queue = &call->shard->queues[class];
    struct span *span = queue->fresh;
    if (!span || span->self != span || queue->fresh_used >= span->slots) {
        if (steal_from_any(call, class, block))
            return true;
        if (!(span = span_create(class)))
            return dequeue(call, class, true, block);
        queue->fresh = span, queue->fresh_used = 0;
    }
    block->span = span;
    block->record = &span->records[queue->fresh_used];
    block->slot = span->base + queue->fresh_used++ * span->slot_bytes;
    return true;
}

static bool unmap_oldest_huge(struct call *call) {
    struct block block;
    if (!dequeue(call, HUGE_CLASS, true, &block))
        return call->shard->huge_waiting = 0, false;
    call->shard->huge_waiting--;
    span_destroy_huge(block.span);
    return true;
}

static bool take_huge(struct call *call, u64 bytes, u64 lead, u64 alignment, bool fenced,
                      struct block *block) {
    while (!(block->span = span_create_huge(bytes, lead, alignment, fenced)))
        if (!unmap_oldest_huge(call))
            return false;
    block->record = block->span->records;
    block->slot = block->span->base;
    return true;
}

static __attribute__((noinline)) bool take_fenced(struct call *call, u64 size, u64 alignment,
                                                  struct block *block) {
    bool below = guard.settings.fence_below;
    u64 redzone = below ? guard.settings.redzone_after : guard.settings.redzone_before;
    u64 body = round_up(size ?: 1, alignment < PAGE ? alignment : PAGE);
    u64 bytes = PAGE + round_up(body + redzone, PAGE);
    u32 class = PLAIN_CLASSES + class_for(bytes / PAGE * 16);
    if (bytes > LARGEST_SLOT || alignment > PAGE) {
        u64 lead = below ? PAGE : (bytes - body) & -(u64)PAGE;
        if (!take_huge(call, bytes, lead, alignment > PAGE ? alignment : PAGE, true, block))
            return false;
    } else if (!dequeue(call, class, false, block) && !take_unused(call, class, block)) {
        return false;
    }
    block_place(block, block->slot + (below ? PAGE : block->span->slot_bytes - body), size);
    if (block->record->reported) /* a fault has opened pages here */
        fence_close(block->span, block->slot, block->slot + block->span->slot_bytes + PAGE);
    if (!fence_open(block->span, block->front & -(u64)PAGE, block->rear))
        return false;
    fence_count(block->span, 1);
    return true;
}

/* A block that is `growing` gets room to grow in place. */
FAST bool slot_take(struct call *call, u64 size, u64 alignment, bool growing, struct block *block) {
    struct block found; /* so that `block` can stay in registers */
    if (UNLIKELY(guard.settings.fence) && fence_is_due(call->shard) &&
        take_fenced(call, size, alignment, &found))
        return *block = found, true;
    u64 before = guard.settings.redzone_before;
    u64 body = round_up(size, ALIGNMENT) + guard.settings.redzone_after;
    u64 bytes = before + alignment - ALIGNMENT + body;
    if (UNLIKELY(bytes > LARGEST_SLOT)) {
        u64 lead = round_up(before, alignment < PAGE ? alignment : PAGE);
        if (!(growing && take_huge(call, lead + body + body / 2, lead, alignment, false, &found)) &&
            !take_huge(call, lead + body, lead, alignment, false, &found))
            return false;
        *block = found;
    } else if (!dequeue(call, class_for(bytes), false, block)) {
        if (!take_unused(call, class_for(bytes), &found))
            return false;
        *block = found;
    }
    block_place(block, round_up(block->slot + before, alignment), size);
    return true;
}

/* Pages that are given back read as zeros, or not at all: that is the fill of such a block. */
static __attribute__((noinline)) void give_back_pages(struct call *call, struct block block) {
    struct span *span = block.span;
    if (span->fenced) {
        fence_count(span, -1);
        fence_close(span, block.slot, block.slot + span->slot_bytes);
        call->shard->freed_clock += LEAST_FENCED_WEIGHT / ALIGNMENT;
    } else {
        system_call(__NR_madvise, span->mapping, span->mapping_bytes, MADV_DONTNEED, 0);
    }
    if (span->class == HUGE_CLASS && ++call->shard->huge_waiting > HUGE_BLOCKS_KEPT)
        unmap_oldest_huge(call);
}

FAST void slot_retire(struct call *call, struct block *block) {
    struct shard *shard = call->shard;
    struct record *record = block->record;
    if (UNLIKELY(block->span->fenced || block->span->class == HUGE_CLASS))
        give_back_pages(call, *block);
    else if (guard.settings.fill_freed)
        paint(block->start, round_up(block->end, ALIGNMENT), guard.settings.fill_freed_byte);
    shard->freed_clock += (block->end - block->start) / ALIGNMENT + 3;
    record->freed = call->stack;
    record->freed_at = shard->freed_clock;
    record->next = 0;
    STORE(record->state, BLOCK_FREED);

    struct queue *queue = &shard->queues[block->span->class];
    *(queue->head ? &queue->tail->next : &queue->head) = block->slot;
    queue->tail = record;
}
