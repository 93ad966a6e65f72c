/* Allocating, releasing and resizing a block. */
#include <errno.h>
#include <string.h>
#include <sys/single_threaded.h>

#include "guard.h"

/* A smaller block always moves, which exposes pointers to the old one. A larger one stays if it
 * can, or growing it in small steps would take quadratic time. */
enum { RESIZE_IN_PLACE_FROM = 1024 };

HOT enum family family_of(enum entry entry) {
    return entry == ENTRY_NEW || entry == ENTRY_DELETE               ? FAMILY_NEW
           : entry == ENTRY_NEW_ARRAY || entry == ENTRY_DELETE_ARRAY ? FAMILY_NEW_ARRAY
                                                                     : FAMILY_MALLOC;
}

HOT void tell_reader(struct call *call, u8 kind, u8 family, u64 address, u64 size) {
    if (guard.writer.ring)
        writer_event(&guard.writer, call->lane, kind, family, address, size, call->number);
}

HOT void note_use(struct span *span) {
    if (UNLIKELY(span->forks != guard.forks))
        span->forks = guard.forks;
}

/* Makes a placed block live. Its first `kept` bytes have their contents already. */
HOT void establish(struct call *call, struct block *block, enum entry entry, u64 kept) {
    struct record *record = block->record;
    u64 size = block->end - block->start;
    STORE(record->state, BLOCK_CHANGING);
    if (entry != ENTRY_CALLOC)
        fill_new(call, block, kept);
    else if (block->span->class != HUGE_CLASS)
        paint(block->start, round_up(block->end, ALIGNMENT), 0);
    paint(block->front, block->start, guard.settings.redzone_byte);
    paint(block->end, block->rear, guard.settings.redzone_byte);
    record->place = size << 20 | (block->start - block->slot) / ALIGNMENT;
    record->allocated = call->stack;
    record->family = family_of(entry);
    record->reported = false;
    record->seal = record_seal(record);
    record->serial = count_allocation(call, block);
    record->thread = thread.id;
    record->thread_serial = ++thread.serial;
    note_use(block->span);
    STORE(record->state, BLOCK_LIVE);
}

HOT bool size_is_possible(struct call *call, u64 size, u64 alignment) {
    u64 most = guard.settings.max_allocation;
    if (UNLIKELY(most && size > most))
        report_limit(call, FAULT_LARGE_ALLOCATION, size, most);
    return (size | alignment) < LARGEST_BLOCK;
}

__attribute__((noinline)) void *allocate_block(const struct caller *caller, enum entry entry,
                                               u64 size, u64 alignment) {
    struct call call;
    struct block block;
    call_begin(&call, caller, entry);
    bool taken = size_is_possible(&call, size, alignment) &&
                 slot_take(&call, size, alignment, false, &block);
    if (LIKELY(taken)) {
        establish(&call, &block, entry, 0);
        tell_reader(&call, EVENT_ALLOCATE, family_of(entry), block.start, size);
    }
    call_end(&call);
    return LIKELY(taken) ? (void *)block.start : (errno = ENOMEM, NULL);
}

/* Reports a pointer that is not the start of a block. Returns the block that was meant, if any:
 * new[] puts the count of objects with destructors before them, and only delete[] knows of it. */
static __attribute__((noinline)) u64 judge_stray(struct call *call, u64 address,
                                                 enum family family) {
    struct block block;
    struct fault fault = {.kind = FAULT_INVALID_FREE, .address = address};
    if (address == (u64)loan)
        return 0;
    if (!block_at(address, &block)) {
        struct span *span = span_at(address);
        if (span && (span->self != span || (block.record && block.record->state)))
            fault.kind = FAULT_RECORDS;
        return report(call, fault, NULL), 0;
    }
    u64 offset = address - block.start;
    bool is_array = block.record->family == FAMILY_NEW_ARRAY && family != FAMILY_NEW_ARRAY;
    if (is_array && block.record->state == BLOCK_LIVE && (offset == 8 || offset == 16) &&
        address <= block.end && ((u64 *)address)[-1] &&
        (block.end - address) % ((u64 *)address)[-1] == 0)
        fault.kind = FAULT_MISMATCHED_FREE;
    report(call, fault, &block);
    return fault.kind == FAULT_MISMATCHED_FREE ? block.start : 0;
}

/* The call of malloc or free may have been a new or delete that the guard does not replace. */
static __attribute__((noinline)) void
judge_mismatch(struct call *call, u64 address, const struct record *record, enum family family) {
    static __thread u64 last_caller, last_answer;
    const u64 *frames;
    enum entry entry;
    bool involves_malloc = family == FAMILY_MALLOC || record->family == FAMILY_MALLOC;
    if (involves_malloc &&
        stack_frames(family == FAMILY_MALLOC ? call->stack : record->allocated, &frames, &entry)) {
        if (last_caller != frames[0])
            last_answer = has_private_operators(last_caller = frames[0]);
        if (last_answer)
            return;
    }
    report_at(call, FAULT_MISMATCHED_FREE, address);
}

HOT bool begin_change(struct record *record) {
    if (__libc_single_threaded)
        return record->state == BLOCK_LIVE && (record->state = BLOCK_CHANGING);
    return REPLACE(record->state, BLOCK_LIVE, BLOCK_CHANGING);
}

/* Takes a live block out of use and checks it. Otherwise reports the pointer and returns false. */
HOT bool seize(struct call *call, u64 address, enum entry entry, struct block *block) {
    if (UNLIKELY(!block_at(address, block) || block->start != address)) {
        if (!(address = judge_stray(call, address, family_of(entry))) || !block_at(address, block))
            return false;
    } else if (UNLIKELY(block->record->family != family_of(entry)) &&
               block->record->state == BLOCK_LIVE) {
        judge_mismatch(call, address, block->record, family_of(entry));
    }
    if (block->record->state == BLOCK_LIVE && UNLIKELY(!block_is_intact(block, BLOCK_LIVE)))
        report_damage(call, block->slot);
    if (LIKELY(begin_change(block->record)))
        return true;
    report_at(call, FAULT_DOUBLE_FREE, address);
    return false;
}

HOT void end_life(struct call *call, const struct block *block) {
    count_free(call, block);
    note_use(block->span);
}

void release(const struct caller *caller, enum entry entry, void *pointer) {
    struct call call;
    struct block block;
    block_prefetch((u64)pointer);
    call_begin(&call, caller, entry);
    if (LIKELY(seize(&call, (u64)pointer, entry, &block))) {
        tell_reader(&call, EVENT_FREE, block.record->family, block.start, 0);
        end_life(&call, &block);
        slot_retire(&call, &block);
    }
    call_end(&call);
}

static bool fits_in_place(const struct block *old, u64 size, struct block *new) {
    if (size < RESIZE_IN_PLACE_FROM || old->span->fenced)
        return false;
    *new = *old;
    block_place(new, old->start, size);
    u64 needed = new->rear - new->slot;
    return needed <= old->span->slot_bytes && needed > old->span->slot_bytes / 2;
}

/* Both events appear at once. A scan that saw neither block would miss the pointers in them. */
HOT void tell_of_move(struct call *call, u64 from, u64 to, u64 size) {
    struct lane *lane = call->lane;
    if (!guard.writer.ring || !writer_reserve(&guard.writer, lane, 2))
        return;
    lane_stamp(&guard.writer, lane, false);
    if (from)
        lane_put(lane, EVENT_FREE, FAMILY_MALLOC, from, 0, call->number);
    lane_put(lane, EVENT_ALLOCATE, FAMILY_MALLOC, to, size, call->number);
    STORE(lane->shared->head, lane->head);
}

/* After a bad pointer the program still gets a block, so that it can run on. */
__attribute__((noinline)) void *resize_block(const struct caller *caller, enum entry entry,
                                             void *pointer, u64 size) {
    struct call call;
    struct block old = {0}, new = {0};
    block_prefetch((u64)pointer);
    call_begin(&call, caller, entry);
    bool valid = seize(&call, (u64)pointer, entry, &old);
    u64 old_size = valid ? old.end - old.start : 0, kept = old_size < size ? old_size : size;
    bool possible = size_is_possible(&call, size, ALIGNMENT);
    bool stays = possible && valid && fits_in_place(&old, size, &new);
    bool taken = stays || (possible && slot_take(&call, size, ALIGNMENT, size > old_size, &new));
    if (taken) {
        if (valid)
            end_life(&call, &old);
        if (!stays)
            memcpy((void *)new.start, (void *)old.start, kept);
        establish(&call, &new, entry, kept);
        tell_of_move(&call, valid ? old.start : 0, new.start, size);
        if (valid && !stays)
            slot_retire(&call, &old);
    } else if (valid) {
        STORE(old.record->state, BLOCK_LIVE);
    }
    call_end(&call);
    return taken ? (void *)new.start : (errno = ENOMEM, NULL);
}
