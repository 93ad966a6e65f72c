/* A copy of the live blocks' records, which can be sorted and printed while no lane is held. */
#include <sys/mman.h>

#include "census.h"

static void take(struct block *block, void *context) {
    struct census *census = context;
    const struct record *record = block->record;
    if (record->state != BLOCK_LIVE || record->serial <= census->after_serial ||
        (census->only_thread && record->thread != census->only_thread) ||
        census->count == census->room)
        return;
    census->blocks[census->count++] =
        (struct counted){*record, 0, block->start, 1, record_size(record)};
}

void census_take(struct census *census) {
    claim_all_lanes();
    settle_totals();
    census->calls = count_calls();
    census->room = census->calls.allocations - census->calls.frees;
    census->blocks = map_memory((census->room + 1) * sizeof *census->blocks, MAP_NORESERVE);
    if (census->blocks)
        for_each_block(true, take, census);
    release_all_lanes();
}

void census_discard(struct census *census) {
    if (census->blocks)
        munmap(census->blocks, (census->room + 1) * sizeof *census->blocks);
}

static void sift(struct counted *blocks, u64 at, u64 count) {
    struct counted moving = blocks[at];
    for (u64 child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && blocks[child + 1].key > blocks[child].key;
        if (blocks[child].key <= moving.key)
            break;
        blocks[at] = blocks[child];
    }
    blocks[at] = moving;
}

/* A heapsort, because qsort allocates. */
void census_sort(struct census *census, u64 (*key)(const struct counted *)) {
    struct counted *blocks = census->blocks;
    for (u64 index = 0; index < census->count; index++)
        blocks[index].key = key(&blocks[index]);
    for (u64 index = census->count / 2; index--;)
        sift(blocks, index, census->count);
    for (u64 last = census->count; last-- > 1;) {
        struct counted largest = blocks[0];
        blocks[0] = blocks[last];
        blocks[last] = largest;
        sift(blocks, 0, last);
    }
}

static u64 fewer_bytes(const struct counted *group) {
    return ~group->bytes;
}

/* Merges the blocks with equal keys, and puts the groups with most bytes first. */
void census_group(struct census *census, u64 (*key)(const struct counted *)) {
    census_sort(census, key);
    u64 groups = 0;
    for (u64 index = 0; index < census->count; index++) {
        struct counted *block = &census->blocks[index];
        if (groups && census->blocks[groups - 1].key == block->key) {
            census->blocks[groups - 1].count++;
            census->blocks[groups - 1].bytes += block->bytes;
        } else {
            census->blocks[groups++] = *block;
        }
    }
    census->count = groups;
    census_sort(census, fewer_bytes);
}
