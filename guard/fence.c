/* Guard pages: which blocks get them, and what a fault on one means. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include "guard.h"

enum { GUARD_INSTALL = 102, GUARD_REMOVE = 103, USUAL_MAP_COUNT = 65530 };

static bool has_markers; /* the kernel can guard a page without splitting its mapping */
static long bytes_left, mappings_left;
static __thread u64 last_opened_page, last_ip;

static long most_mappings(void) {
    char text[24] = {0};
    long file =
        system_call(__NR_open, (long)"/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC, 0, 0);
    system_call(__NR_read, file, (long)text, sizeof text - 1, 0);
    system_call(__NR_close, file, 0, 0, 0);
    return atol(text) ?: USUAL_MAP_COUNT;
}

/* The fences may take a quarter of the memory and half of the mappings. */
void fence_start(void) {
    struct sysinfo system;
    sysinfo(&system);
    bytes_left = system.totalram * system.mem_unit / 4;
    mappings_left = most_mappings() / 2;
    has_markers = !system_call(__NR_madvise, 0, 0, GUARD_INSTALL, 0);
    signals_start();
}

static u64 next_random(struct shard *shard) {
    shard->random = (shard->random ?: ticks()) * 6364136223846793005ull + 1442695040888963407ull;
    return shard->random >> 32;
}

bool fence_is_due(struct shard *shard) {
    if (next_random(shard) * guard.settings.fence_every >> 32)
        return false;
    if (LOAD(bytes_left) > 0 && LOAD(mappings_left) > 0)
        return true;
    if (!guard.fences_ran_out)
        guard.fences_ran_out = thread.has_news = true;
    return false;
}

static bool uses_markers(const struct span *span) {
    return has_markers && span->class != HUGE_CLASS; /* markers would need all its page tables */
}

/* `change` is 1 for a new fenced block and -1 for one that goes. */
void fence_count(const struct span *span, long change) {
    ADD(bytes_left, -change * PAGE);
    if (!uses_markers(span))
        ADD(mappings_left, -change * 2);
}

void fence_close(const struct span *span, u64 start, u64 end) {
    if (uses_markers(span)) {
        system_call(__NR_madvise, start, end - start, GUARD_INSTALL, 0);
    } else {
        system_call(__NR_mprotect, start, end - start, PROT_NONE, 0);
        system_call(__NR_madvise, start, end - start, MADV_DONTNEED, 0);
    }
}

bool fence_open(const struct span *span, u64 start, u64 end) {
    return uses_markers(span)
               ? !system_call(__NR_madvise, start, end - start, GUARD_REMOVE, 0)
               : !system_call(__NR_mprotect, start, end - start, PROT_READ | PROT_WRITE, 0);
}

static u64 distance(const struct block *block, u64 address) {
    return address < block->start ? block->start - address
           : address < block->end ? 0
                                  : address - block->end;
}

/* A guard page lies between two slots. The nearer block is the likelier source. */
static bool nearest_block(struct span *span, u64 address, struct block *block) {
    struct block before;
    u64 index = (address - span->base) / span->slot_bytes;
    bool found = block_in(span, index, block);
    if ((found && address >= (block->front & -(u64)PAGE)) || !block_in(span, index - 1, &before))
        return found;
    if (!found || distance(&before, address) <= distance(block, address))
        *block = before;
    return true;
}

/* Reports a fault on one of the guard's pages and opens the page, so that the program can go on.
 * False if the fault is the program's own affair. */
bool fence_explains(u64 address, bool write, u64 ip, u64 sp, u64 bp) {
    struct span *span = span_at(address);
    struct block block;
    u64 page = address & -(u64)PAGE;
    if (!span || span->self != span || !span->fenced || !nearest_block(span, address, &block))
        return false;
    bool live = block.record->state == BLOCK_LIVE;
    if (live && page >= (block.front & -(u64)PAGE) && page < block.rear)
        return false; /* the program protected its own block */

    struct call call;
    call_begin(&call, NULL, ENTRY_NONE);
    bool opened = fence_open(span, page, page + PAGE);
    /* One loop or copy that runs on from page to page is one error. */
    u64 step = page > last_opened_page ? page - last_opened_page : last_opened_page - page;
    bool runs_on = step == PAGE && ip == last_ip;
    if (!runs_on) {
        enum fault_kind kind = !live                   ? FAULT_USE_AFTER_FREE
                               : address < block.start ? FAULT_UNDERFLOW
                                                       : FAULT_OVERFLOW;
        stack_capture(&call, ip + 1, sp, bp, ENTRY_NONE);
        struct fault fault = {.kind = kind,
                              .address = address,
                              .access = (write ? ACCESS_WRITE : ACCESS_READ) | ACCESS_CAUGHT};
        report(&call, fault, &block);
    }
    block.record->reported = true;
    last_opened_page = page, last_ip = ip;
    call_end(&call);
    return opened;
}
