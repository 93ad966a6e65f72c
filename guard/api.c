/* The functions behind include/memtrace.h. */
#include <stdio.h>
#include <string.h>

#include "census.h"
#include "include/memtrace.h"

enum { FIRST_BYTES = 16 };

static u32 thread_filter(int flags) {
    start_if_needed();
    return flags & MEMTRACE_THIS_THREAD ? thread.id : 0;
}

/* The line is printed first, since an error may halt the program. */
EXPORT size_t memtrace_guard_check_heap(const char *file, int line, const char *message,
                                        int flags) {
    u32 only_thread = thread_filter(flags);
    message = message ?: "";
    say("checking %s at %s:%d%s%s", only_thread ? "this thread's blocks" : "the heap", file, line,
        *message ? ": " : "", message);
    struct call call;
    claim_all_lanes();
    call_begin(&call, CALLER, ENTRY_NONE);
    u64 damaged = check_heap(&call, only_thread, true);
    call_end(&call);
    release_all_lanes();
    if (damaged)
        say("%llu damaged block%s at %s:%d", COUNTED(damaged), file, line);
    return damaged;
}

static const char *flaw_of(struct call *call, u64 address) {
    struct block block;
    if (!block_at(address, &block))
        return "is not in the heap";
    if (block.record->state != BLOCK_LIVE)
        return report_at(call, FAULT_USE_AFTER_FREE, address), "is in a freed block";
    if (!block_is_intact(&block, BLOCK_LIVE))
        return report_damage(call, block.slot), "is in a damaged block";
    return address < block.start || address > block.end ? "is outside its block" : NULL;
}

EXPORT size_t memtrace_guard_check_pointer(const char *file, int line, const void *pointer) {
    struct call call;
    call_begin(&call, CALLER, ENTRY_NONE);
    const char *flaw = flaw_of(&call, (u64)pointer);
    bool has_news = thread.has_news;
    thread.has_news = false;
    call_end(&call);
    if (flaw)
        say("the pointer %p at %s:%d %s", pointer, file, line, flaw);
    if (has_news)
        tell_news();
    return flaw != NULL;
}

/* From here on serial numbers are handed out one by one, and the totals are always current. */
static u64 become_exact(void) {
    if (!LOAD(guard.exact) || !guard.ready) {
        claim_all_lanes();
        settle_totals();
        release_all_lanes();
    }
    return LOAD(guard.serials);
}

EXPORT memtrace_section memtrace_guard_begin_section(void) {
    return become_exact();
}

static void describe_contents(const struct counted *leak, bool as_hex, char *text) {
    u8 bytes[FIRST_BYTES + 1] = {0};
    u64 count = leak->bytes < FIRST_BYTES ? leak->bytes : FIRST_BYTES;
    /* Another thread may have freed the block by now, and its pages with it. */
    if (!page_is_readable(leak->start) || !page_is_readable(leak->start + count - !!count))
        count = 0;
    memcpy(bytes, (const void *)leak->start, count);
    for (const u8 *byte = bytes; *byte; byte++)
        as_hex |= (*byte < ' ' && *byte != '\n' && *byte != '\t') || *byte > '~';
    if (!as_hex && bytes[0] && bytes[1]) {
        sprintf(text, " \"%s\"", bytes);
        return;
    }
    for (u64 index = 0; index < count; index++)
        text += sprintf(text, " %02x", bytes[index]);
}

static u64 by_serial(const struct counted *block) {
    return block->record.serial;
}

/* The first printf or scanf in a section allocates a buffer that libc keeps. */
static bool is_stream_buffer(u64 address) {
    return address == (u64)stdout->_IO_buf_base || address == (u64)stdin->_IO_buf_base;
}

EXPORT size_t memtrace_guard_list_leaks(const char *file, int line, memtrace_section section,
                                        int flags) {
    struct census census = {.after_serial = section, .only_thread = thread_filter(flags)};
    census_take(&census);
    census_sort(&census, by_serial);
    u64 count = 0, bytes = 0;
    for (u64 index = 0; index < census.count; index++)
        if (!is_stream_buffer(census.blocks[index].start))
            bytes += (census.blocks[count++] = census.blocks[index]).bytes;
    say("the section that ends at %s:%d left %llu block%s, %llu bytes", file, line, COUNTED(count),
        bytes);
    for (struct counted *leak = census.blocks; leak < census.blocks + count; leak++) {
        char contents[3 * FIRST_BYTES + 1] = "";
        describe_contents(leak, flags & MEMTRACE_HEX, contents);
        say("  thread %u, number %u in the thread and %llu in the process: %llu bytes at %#llx:%s",
            leak->record.thread, leak->record.thread_serial, leak->record.serial, leak->bytes,
            leak->start, contents);
        if (leak + 1 == census.blocks + count || leak[1].record.allocated != leak->record.allocated)
            say_stack(NULL, leak->record.allocated);
    }
    census_discard(&census);
    return count;
}

EXPORT void memtrace_guard_halt_at(unsigned long long serial) {
    become_exact();
    guard.settings.halt_at = serial;
}

EXPORT void memtrace_guard_set_heap_limit(size_t bytes) {
    become_exact();
    guard.settings.heap_limit = bytes;
    guard.over_limit = false;
}

EXPORT void memtrace_guard_set_log(memtrace_log_function function, void *context) {
    log_context = context;
    log_callback = function;
}

static u64 by_thread(const struct counted *block) {
    return block->record.thread;
}

EXPORT size_t memtrace_guard_figure(enum memtrace_figure figure) {
    become_exact();
    if (figure == MEMTRACE_LIVE_BYTES)
        return LOAD(guard.live);
    if (figure == MEMTRACE_PEAK_BYTES)
        return LOAD(guard.peak);
    if (figure == MEMTRACE_ALLOCATIONS)
        return count_calls().allocations;
    struct census census = {0};
    census_take(&census);
    census_group(&census, by_thread);
    const struct counted *top = census.count ? census.blocks : &(struct counted){0};
    u64 value = figure == MEMTRACE_TOP_THREAD ? top->record.thread : top->bytes;
    census_discard(&census);
    return value;
}
