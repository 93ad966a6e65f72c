/* Fills new blocks as the board says, and logs what becomes of each process. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "uninit.h"

enum { ALWAYS_FILLED = 64 << 10, LONGEST_COPY = (TILE_BYTES / FILL_PERIOD - 2) * FILL_PERIOD };

struct uninit uninit;
static struct calls inherited_calls;

/* `link` is NULL in a forked child, which keeps the board. A program that cannot open the board
 * logs no start, and so is missed. */
bool uninit_open(const char *link) {
    if (!link) {
        inherited_calls = count_calls();
        return uninit.board;
    }
    if (*link != '/')
        return false;
    long file = system_call(__NR_open, (long)link, O_RDWR | O_CLOEXEC, 0, 0);
    struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    system_call(__NR_close, file, 0, 0, 0);
    if (board != MAP_FAILED) {
        system_call(__NR_madvise, (long)board, sizeof *board, MADV_RANDOM, 0); /* no read-ahead */
        uninit = (struct uninit){board, !board->by_site};
        uninit_log_program(LOG_START, guard.started);
    }
    return true;
}

/* Returns the entry's place, or 0 if the log is full. */
u32 uninit_log(enum log_kind kind, u64 pid, u64 first, const void *payload, u64 bytes) {
    u64 words = round_up(sizeof(struct log_entry) + bytes, 8) / 8;
    u64 place = 1 + ADD(uninit.board->log_used, words);
    if (place > LOG_WORDS - words)
        return 0;
    struct log_entry *entry = (struct log_entry *)&uninit.board->log[place];
    entry->words = words, entry->pid = pid, entry->first = first;
    if (bytes)
        memcpy(entry->payload, payload, bytes);
    STORE(entry->kind, kind);
    return place;
}

static void log_exit(void) {
    struct calls calls = count_calls();
    struct exit_totals totals = {calls.allocations - inherited_calls.allocations,
                                 calls.frees - inherited_calls.frees, guard.live, guard.peak,
                                 guard.errors};
    for (u32 index = 0; index <= guard.writer.last_lane; index++)
        totals.live += guard.shards[index].live;
    uninit_log(LOG_EXIT, guard.pid, 0, &totals, sizeof totals);
}

void uninit_note(u8 kind, u64 first, u64 second, const void *payload, u64 bytes) {
    if (kind == NOTE_EXEC)
        uninit_log(LOG_EXEC, first, second, payload, bytes);
    else if (kind == NOTE_EXEC_FAILED)
        uninit_log(LOG_EXEC_FAILED, first, 0, NULL, 0);
    else if (kind == NOTE_REMARK)
        uninit_log(LOG_REMARK, guard.pid, first, NULL, 0);
    else if (kind == NOTE_EXIT)
        log_exit();
    else if (kind == EVENT_LIBRARIES)
        uninit_forget_code();
}

/* Filling makes memory resident that the program may never use, so the largest blocks get it only
 * while the live heap is within the limit. The rest of such a block is fresh from the kernel. */
static u64 affordable_end(u64 from, u64 to) {
    long room = guard.settings.fill_new_limit - LOAD(guard.live);
    u64 end = room > (long)(from + ALWAYS_FILLED) ? (u64)room : from + ALWAYS_FILLED;
    if (end >= to)
        return to;
    uninit.board->fell_short = true;
    return end;
}

/* Each block starts at another place in the tile, so that unset bytes of two blocks differ. */
HOT void lay_tile(u64 block, u64 from, u64 to) {
    const u8 *tile = uninit.board->tile + (thread.serial + from) % FILL_PERIOD;
    for (; to - from > LONGEST_COPY; from += LONGEST_COPY)
        memcpy((void *)(block + from), tile, LONGEST_COPY);
    memcpy((void *)(block + from), tile, to - from);
}

/* Zeros are always written, even to fresh pages, so that no fill takes much longer than another. */
__attribute__((noinline)) void uninit_fill(u32 stack, struct block block, u64 from, u64 to) {
    if (from >= to)
        return;
    if (UNLIKELY(block.span->class == HUGE_CLASS))
        to = affordable_end(from, to);
    struct choice choice = uninit.skips_stacks ? uninit.board->otherwise
                                               : uninit_choice(stack, block.end - block.start);
    u64 start = choice.start > from ? choice.start : from, end = choice.end < to ? choice.end : to;
    if (start != from || end != to)
        paint(block.start + from, block.start + to, 0);
    if (start < end)
        lay_tile(block.start, start, end);
}
