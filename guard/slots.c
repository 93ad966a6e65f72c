/* Finds a slot for a new block. Freed slots are checked and used again in address order, which
 * keeps the program's data close together and its misses of the cache predictable. */
#include <sys/mman.h>

#include "guard.h"

enum { HUGE_BLOCKS_KEPT = 8, LEAST_FENCED_WEIGHT = 512 };

HOT bool is_reusable(struct call *call, struct span *span, u64 index, struct block *block) {
    if (!has_served_its_time(call->shard, &span->records[index]))
        return span->freed++, false;
    if (UNLIKELY(!block_in(span, index, block))) {
        report_at(call, FAULT_RECORDS, (u64)block->record);
        return false;
    }
    if (UNLIKELY(!block_is_intact(block, BLOCK_FREED)))
        report_damage(call, block->slot);
    return true;
}

HOT bool take_swept(struct call *call, u32 class, struct block *block) {
    struct queue *queue = &call->shard->queues[class];
    do {
        struct span *span = queue->swept;
        while (LIKELY(span && span->self == span && queue->next_slot < span->slots)) {
            u64 index = queue->next_slot++;
            u8 state = LOAD(span->records[index].state);
            if (state == BLOCK_NONE ||
                (state == BLOCK_FREED && is_reusable(call, span, index, block))) {
                block->span = span;
                block->record = &span->records[index];
                block->slot = span->base + index * span->slot_bytes;
                __builtin_prefetch(block->record + 8, 1);
                __builtin_prefetch((char *)block->slot + 4 * span->slot_bytes, 1);
                __builtin_prefetch((char *)block->slot + 4 * span->slot_bytes + 64, 1);
                return true;
            }
        }
    } while (begin_sweep(call, class));
    return false;
}

static __attribute__((noinline)) bool take_huge(struct call *call, u64 bytes, u64 lead,
                                                u64 alignment, bool fenced, struct block *block) {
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
    } else if (!take_swept(call, class, block)) {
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
        return *block = found, without_traces(block->span, 512);
    u64 before = guard.settings.redzone_before;
    u64 body = round_up(size, ALIGNMENT) + guard.settings.redzone_after;
    u64 bytes = before + alignment - ALIGNMENT + body;
    if (UNLIKELY(bytes > LARGEST_SLOT)) {
        u64 lead = round_up(before, alignment < PAGE ? alignment : PAGE);
        if (!(growing && take_huge(call, lead + body + body / 2, lead, alignment, false, &found)) &&
            !take_huge(call, lead + body, lead, alignment, false, &found))
            return false;
        *block = found;
    } else if (!take_swept(call, class_for(bytes), block)) {
        return false;
    }
    block_place(block, round_up(block->slot + before, alignment), size);
    return true;
}

/* Pages that are given back read as zeros, or not at all: that is the fill of such a block. */
static __attribute__((noinline)) void give_back_pages(struct call *call, struct span *span,
                                                      u64 slot) {
    if (span->fenced) {
        fence_count(span, -1);
        fence_close(span, slot, slot + span->slot_bytes);
        call->shard->freed_bytes += LEAST_FENCED_WEIGHT;
    } else {
        system_call(__NR_madvise, span->mapping, span->mapping_bytes, MADV_DONTNEED, 0);
    }
    if (span->class == HUGE_CLASS && ++call->shard->huge_waiting > HUGE_BLOCKS_KEPT)
        unmap_oldest_huge(call);
}

FAST void slot_retire(struct call *call, struct block *block) {
    if (UNLIKELY(block->span->fenced || block->span->class == HUGE_CLASS))
        give_back_pages(call, block->span, block->slot);
    else if (guard.settings.fill_freed)
        paint(block->start, round_up(block->end, ALIGNMENT), guard.settings.fill_freed_byte);
    bool is_huge = block->span->class == HUGE_CLASS; /* those are limited by number */
    quarantine(call, block, is_huge ? 0 : block->end - block->start + 2 * ALIGNMENT);
}
