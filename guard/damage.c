/* Finds writes to redzones and to freed blocks, and which block each belongs to. */
#include "guard.h"

enum { PAGES_AT_ONCE = 256 };

/* A freed huge block's pages were given back, so only those that are there again can be dirty. */
static __attribute__((noinline)) u64 first_write_to_pages(u64 start, u64 end) {
    u8 resident[PAGES_AT_ONCE];
    for (u64 base = start & -(u64)PAGE; base < end; base += PAGES_AT_ONCE * PAGE) {
        u64 bytes = end - base < PAGES_AT_ONCE * PAGE ? end - base : PAGES_AT_ONCE * PAGE;
        if (system_call(__NR_mincore, base, bytes, (long)resident, 0))
            break;
        for (u64 page = base; page < base + bytes; page += PAGE) {
            u64 limit = page + PAGE;
            u64 found = resident[(page - base) / PAGE] & 1 ? first_other(page, limit, 0) : limit;
            if (found != limit)
                return found;
        }
    }
    return 0;
}

FAST bool block_is_intact(const struct block *block, enum block_state state) {
    u8 byte = guard.settings.redzone_byte;
    if (state == BLOCK_LIVE)
        return is_painted(block->front, block->start, byte) &&
               is_painted(block->end, block->rear, byte);
    if (UNLIKELY(block->span->fenced))
        return true;
    if (UNLIKELY(block->span->class == HUGE_CLASS))
        return !first_write_to_pages(block->start, block->end);
    return !guard.settings.fill_freed || is_painted(block->start, round_up(block->end, ALIGNMENT),
                                                    guard.settings.fill_freed_byte);
}

static bool is_changed(u64 address) {
    return *(const u8 *)address != guard.settings.redzone_byte;
}

static bool is_plain(const struct span *span) {
    return span && !span->fenced && span->class != HUGE_CLASS;
}

static bool edge_is_changed(const struct block *block, int direction) {
    return is_changed(direction < 0 ? block->front : block->rear - 1);
}

/* Moves to the next block in `direction` if damage runs on from this one's redzone to that one's.
 * Slots that were never used may lie between them. */
static bool follow_damage(struct block *block, int direction) {
    if (!is_plain(block->span) || !edge_is_changed(block, direction))
        return false;
    struct block other;
    u64 address = direction < 0 ? block->slot - 1 : block->slot + block->span->slot_bytes;
    for (; is_plain(span_at(address)); address += direction * ALIGNMENT) {
        if (!block_at(address, &other))
            continue;
        if (other.record->state == BLOCK_CHANGING || !edge_is_changed(&other, -direction))
            return false;
        *block = other;
        return true;
    }
    return false;
}

static void report_write(struct call *call, enum fault_kind kind, u64 address,
                         struct block *block) {
    report(call, (struct fault){.kind = kind, .address = address, .access = ACCESS_WRITE}, block);
}

static void report_own_damage(struct call *call, struct block *block) {
    u8 byte = guard.settings.redzone_byte;
    if (block->record->state == BLOCK_FREED) {
        u64 end = round_up(block->end, ALIGNMENT);
        u64 address = block->span->class == HUGE_CLASS
                          ? first_write_to_pages(block->start, block->end)
                          : first_other(block->start, end, guard.settings.fill_freed_byte);
        return report_write(call, FAULT_USE_AFTER_FREE, address, block);
    }
    u64 overflow = first_other(block->end, block->rear, byte), underflow = block->start;
    while (underflow > block->front && !is_changed(underflow - 1))
        underflow--;
    if (underflow > block->front)
        report_write(call, FAULT_UNDERFLOW, underflow - 1, block);
    if (overflow < block->rear)
        report_write(call, FAULT_OVERFLOW, overflow, block);
}

/* One long write damages a row of blocks, and is one error. */
__attribute__((noinline)) void report_damage(struct call *call, u64 slot) {
    struct block first;
    if (!block_at(slot, &first) || first.record->reported)
        return;
    while (follow_damage(&first, -1))
        ;
    struct block last = first;
    bool known = first.record->reported;
    do
        last.record->reported = true;
    while (follow_damage(&last, 1));
    /* An overflow starts right behind its block. If this damage does not, it came from above. */
    bool from_above = last.record != first.record && last.record->state == BLOCK_LIVE &&
                      is_changed(last.start - 1) &&
                      (first.record->state == BLOCK_FREED ? !known : !is_changed(first.end));
    if (from_above || !known)
        report_own_damage(call, from_above ? &last : &first);
}

struct survey {
    struct call *call;
    u32 only_thread;
    u64 damaged;
};

static void check_block(struct block *block, void *context) {
    struct survey *survey = context;
    enum block_state state = block->record->state;
    if (survey->only_thread &&
        (state != BLOCK_LIVE || block->record->thread != survey->only_thread))
        return;
    if (!block_is_intact(block, state)) {
        report_damage(survey->call, block->slot);
        survey->damaged++;
    }
}

/* Returns the number of damaged blocks, whether reported before or not. All lanes must be held. */
u64 check_heap(struct call *call, u32 only_thread, bool inherited_too) {
    struct survey survey = {call, only_thread, 0};
    u64 overwritten = for_each_block(inherited_too, check_block, &survey);
    if (overwritten)
        report_at(call, FAULT_RECORDS, overwritten);
    return survey.damaged + !!overwritten;
}
