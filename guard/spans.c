/* Address space: spans are cut from arenas without a lock, and found again by address. */
#include <errno.h>
#include <sys/mman.h>

#include "guard.h"

enum { FIRST_ARENA = 2 << 20, GRANULES_IN_LEAF = 1 << (32 - GRANULE_BITS) };

struct pool {
    struct range *arena;
    u64 mapped;
};

static struct pool plain_pool, fenced_pool, record_pool;
static struct span *spare_huge_spans;
static bool spares_locked;

void *map_memory(u64 bytes, int flags) {
    int saved = errno;
    void *memory =
        mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    errno = saved;
    return memory == MAP_FAILED ? NULL : memory;
}

static struct range *new_range(u64 start, u64 end, bool is_heap) {
    u64 index = ADD(guard.range_count, 1);
    if (index >= MOST_RANGES)
        return NULL;
    guard.ranges[index] = (struct range){start, end, start, is_heap};
    return &guard.ranges[index];
}

void add_range(u64 start, u64 end) {
    new_range(start, end, false);
}

/* Runaway writes stop at an inaccessible page on either side. */
static u64 map_walled(u64 bytes) {
    u64 start = (u64)map_memory(bytes + 2 * PAGE, MAP_NORESERVE);
    if (!start)
        return 0;
    system_call(__NR_mprotect, start, PAGE, PROT_NONE, 0);
    system_call(__NR_mprotect, start + PAGE + bytes, PAGE, PROT_NONE, 0);
    return start + PAGE;
}

/* Memory that the leak scan leaves out. */
void *map_private(u64 bytes) {
    bytes = round_up(bytes, PAGE);
    u64 start = map_walled(bytes);
    if (start)
        add_range(start, start + bytes);
    return (void *)start;
}

static bool pool_grow(struct pool *pool) {
    bool is_heap = pool != &record_pool;
    u64 bytes =
            round_up(pool->mapped < 32 << 20 ? pool->mapped * 3 : pool->mapped / 4, FIRST_ARENA),
        start;
    for (bytes += FIRST_ARENA; !(start = map_walled(bytes)); bytes = round_up(bytes / 2, GRANULE))
        if (bytes <= FIRST_ARENA)
            return false;
    struct range *arena = new_range(start, start + bytes, is_heap);
    if (!arena)
        return false;
    arena->next = round_up(start + PAGE, GRANULE); /* an underflow finds some room */
    ADD(pool->mapped, bytes);
    STORE(pool->arena, arena);
    return true;
}

static u64 pool_take(struct pool *pool, u64 bytes) {
    for (;;) {
        struct range *arena = LOAD(pool->arena);
        u64 start = arena ? ADD(arena->next, bytes) : 0;
        if (arena && start + bytes + PAGE <= arena->end)
            return start;
        if (arena == LOAD(pool->arena) && !pool_grow(pool))
            return 0;
    }
}

static bool enter_in_directory(u64 start, u64 end, struct span *span) {
    for (u64 address = start; address < end; address += GRANULE) {
        struct span ***leaf = &guard.directory[address >> 32];
        if (!LOAD(*leaf))
            REPLACE(*leaf, NULL, (struct span **)pool_take(&record_pool, GRANULES_IN_LEAF * 8));
        if (!*leaf)
            return false;
        STORE((*leaf)[(u32)address >> GRANULE_BITS], span);
    }
    return true;
}

static struct span *new_span(u32 slots, struct span **list) {
    u64 bytes = round_up(sizeof(struct span) + slots * sizeof(struct record), 64);
    struct span *span = (struct span *)pool_take(&record_pool, bytes);
    if (!span)
        return NULL;
    span->self = span;
    do
        span->next = LOAD(*list);
    while (!REPLACE(*list, span->next, span));
    return span;
}

struct span *span_create(u32 class) {
    bool fenced = class >= PLAIN_CLASSES;
    u64 slot_bytes = fenced ? class_bytes(class - PLAIN_CLASSES) / 16 * PAGE : class_bytes(class);
    u64 wanted = slot_bytes < PAGE ? GRANULE : slot_bytes < 4 * GRANULE ? 4 * GRANULE : slot_bytes;
    u64 last_guard = fenced ? PAGE : 0, bytes = round_up(wanted + last_guard, GRANULE);
    u32 slots = (bytes - last_guard) / slot_bytes;
    u64 base = pool_take(fenced ? &fenced_pool : &plain_pool, bytes);
    struct span *span = base ? new_span(slots, &guard.spans) : NULL;
    if (!span)
        return NULL;
    span->base = base, span->slot_bytes = slot_bytes, span->slots = slots;
    span->reciprocal = (1ull << 42) / slot_bytes + 1;
    span->class = class, span->fenced = fenced;
    if (fenced)
        fence_close(span, base, base + bytes);
    else if (slot_bytes < PAGE && plain_pool.mapped > FIRST_ARENA) /* one call for 16 page faults */
        system_call(__NR_madvise, base, bytes, MADV_POPULATE_WRITE, 0);
    return enter_in_directory(base, base + bytes, span) ? span : NULL;
}

/* Whoever finds the list of spares busy does without. */
static struct span *exchange_spare(struct span *given) {
    if (__atomic_test_and_set(&spares_locked, __ATOMIC_ACQUIRE))
        return NULL;
    struct span *first = spare_huge_spans;
    if (given)
        given->next_queued = first;
    spare_huge_spans = given ? given : first ? first->next_queued : NULL;
    __atomic_clear(&spares_locked, __ATOMIC_RELEASE);
    return first;
}

/* The slot is laid so that a block `lead` bytes into it has the alignment. */
struct span *span_create_huge(u64 bytes, u64 lead, u64 alignment, bool fenced) {
    bytes = round_up(bytes, PAGE);
    u64 mapping_bytes = bytes + 2 * GRANULE + PAGE + (alignment > PAGE ? alignment : 0);
    u64 mapping = (u64)map_memory(round_up(mapping_bytes, PAGE), 0);
    if (!mapping)
        return NULL;
    u64 base = round_up(round_up(mapping, GRANULE) + lead, alignment) - lead;
    struct span *span = exchange_spare(NULL) ?: new_span(1, &guard.huge_spans);
    if (!span || !enter_in_directory(base & -(u64)GRANULE, base + bytes + PAGE, span)) {
        system_call(__NR_munmap, mapping, mapping_bytes, 0, 0);
        return NULL;
    }
    span->base = base, span->slot_bytes = bytes, span->slots = 1;
    span->class = HUGE_CLASS, span->fenced = fenced;
    span->mapping = mapping, span->mapping_bytes = round_up(mapping_bytes, PAGE);
    if (fenced)
        fence_close(span, mapping, mapping + span->mapping_bytes);
    return span;
}

void span_destroy_huge(struct span *span) {
    u64 mapping = span->mapping, bytes = span->mapping_bytes;
    enter_in_directory(span->base & -(u64)GRANULE, span->base + span->slot_bytes + PAGE, NULL);
    *span->records = (struct record){0};
    span->mapping_bytes = span->slots = span->freed = 0;
    span->held = false;
    system_call(__NR_munmap, mapping, bytes, 0, 0);
    exchange_spare(span);
}

FAST struct span *span_at(u64 address) {
    struct span **leaf = address >> 47 ? NULL : guard.directory[address >> 32];
    return leaf ? leaf[(u32)address >> GRANULE_BITS] : NULL;
}

FAST void block_place(struct block *block, u64 start, u64 size) {
    block->start = start;
    block->end = start + size;
    block->front = start - guard.settings.redzone_before;
    block->rear = round_up(block->end, ALIGNMENT) + guard.settings.redzone_after;
    if (UNLIKELY(block->span->fenced)) {
        if (block->front < block->slot + PAGE)
            block->front = block->slot + PAGE;
        block->rear = round_up(guard.settings.fence_below ? block->rear : block->end + !size, PAGE);
    }
}

/* Describes a slot's block. False if the slot has none, or its record cannot be trusted. */
FAST bool block_in(struct span *span, u64 index, struct block *block) {
    if (UNLIKELY(span->self != span || index >= span->slots))
        return block->record = NULL, false;
    struct record *record = &span->records[index];
    block->span = span, block->record = record;
    block->slot = span->base + index * span->slot_bytes;
    block_place(block, block->slot + (record->place & 0xfffff) * ALIGNMENT, record_size(record));
    return LIKELY(record->state - 1u < BLOCK_FREED && record->seal == record_seal(record) &&
                  block->front >= block->slot && block->rear - block->slot <= span->slot_bytes);
}

FAST bool block_at(u64 address, struct block *block) {
    struct span *span = span_at(address);
    if (UNLIKELY(!span))
        return block->record = NULL, false;
    return block_in(span, (address - span->base) * span->reciprocal >> 42, block);
}

/* Starts to fetch a slot's record and both its ends, which are often in no cache. */
FAST void block_prefetch(u64 address) {
    struct span *span = span_at(address);
    if (UNLIKELY(!span))
        return;
    u64 index = (address - span->base) * span->reciprocal >> 42;
    const char *slot = (const char *)span->base + index * span->slot_bytes;
    __builtin_prefetch(&span->records[index], 1);
    __builtin_prefetch(slot, 1);
    __builtin_prefetch(slot + span->slot_bytes - 1, 1);
}

static bool is_blank(const struct record *record) {
    return record->state == BLOCK_NONE || record->state == BLOCK_CHANGING;
}

/* Visits live and freed blocks. All lanes must be held. Returns an overwritten record, or 0. */
u64 for_each_block(bool inherited_too, void (*visit)(struct block *, void *), void *context) {
    u64 overwritten = 0;
    struct span *lists[] = {guard.spans, guard.huge_spans};
    for (int list = 0; list < 2; list++) {
        for (struct span *span = lists[list]; span; span = span->next) {
            if (span->self != span) {
                overwritten = (u64)span;
                break;
            }
            for (u32 index = 0; index < span->slots; index++) {
                struct block block;
                if (is_blank(&span->records[index]) ||
                    (!inherited_too && span->forks != guard.forks))
                    continue;
                if (block_in(span, index, &block))
                    visit(&block, context);
                else
                    overwritten = (u64)block.record;
            }
        }
    }
    return overwritten;
}
