/* Errors go to the reader at once. They are printed, and halted for, when the call ends and holds
 * no lane, because a log callback or a debugger may use the heap. */
#include <errno.h>

#include "guard.h"

/* The reader needs the process as it was to name an error's stacks and memory. It soon knows all.
 */
enum { FAULTS_WORTH_A_WAIT = 64 };

static const char *const kind_names[] = {
    [FAULT_OVERFLOW] = "overflow",
    [FAULT_UNDERFLOW] = "underflow",
    [FAULT_USE_AFTER_FREE] = "use-after-free",
    [FAULT_DOUBLE_FREE] = "double-free",
    [FAULT_INVALID_FREE] = "invalid-free",
    [FAULT_MISMATCHED_FREE] = "mismatched-free",
    [FAULT_LARGE_ALLOCATION] = "limit",
    [FAULT_HEAP_LIMIT] = "limit",
    [FAULT_RECORDS] = "overflow",
};

static const char *const entry_names[] = {
    "",
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "memalign",
    "posix_memalign",
    "aligned_alloc",
    "valloc",
    "pvalloc",
    "free",
    "new",
    "new[]",
    "delete",
    "delete[]",
};

static u64 faults_kept(void) {
    u64 count = LOAD(guard.fault_count);
    return count < MOST_FAULTS ? count : MOST_FAULTS;
}

/* Returns whether no error with these stacks was seen before. */
static bool remember(const struct fault *fault) {
    for (struct fault *old = guard.faults; old < guard.faults + faults_kept(); old++)
        if (LOAD(old->count) && old->kind == fault->kind && old->allocated == fault->allocated &&
            old->freed == fault->freed && old->detected == fault->detected)
            return ADD(old->count, 1), false;
    u64 index = ADD(guard.fault_count, 1);
    if (index < MOST_FAULTS) {
        guard.faults[index] = *fault;
        STORE(guard.faults[index].count, 1);
    }
    return true;
}

__attribute__((noinline)) void report(struct call *call, struct fault fault,
                                      const struct block *block) {
    fault.detected = call->stack;
    fault.thread = thread.id;
    fault.time = monotonic_ns();
    if (block) {
        fault.block = block->start;
        fault.size = block->end - block->start;
        fault.allocated = block->record->allocated;
        fault.freed = LOAD(block->record->state) == BLOCK_FREED ? block->record->freed : 0;
    } else if (fault.limit) {
        fault.allocated = call->stack, fault.detected = 0;
    }
    bool is_new = remember(&fault);
    ADD(guard.errors, 1);
    thread.has_news = true;
    thread.must_halt = guard.settings.halt;
    if (!guard.writer.ring)
        return;
    fault.count = 1;
    fault.allocated = stack_number(call, fault.allocated);
    fault.freed = stack_number(call, fault.freed);
    fault.detected = stack_number(call, fault.detected);
    writer_note(&guard.writer, call->lane, NOTE_FAULT, 0, 0, &fault, sizeof fault);
    if (is_new && faults_kept() <= FAULTS_WORTH_A_WAIT)
        writer_await(&guard.writer, call->lane, 0);
}

/* With the block that `address` is in, if any. */
__attribute__((noinline)) void report_at(struct call *call, enum fault_kind kind, u64 address) {
    struct block block;
    report(call, (struct fault){.kind = kind, .address = address},
           block_at(address, &block) ? &block : NULL);
}

__attribute__((noinline)) void report_limit(struct call *call, enum fault_kind kind, u64 size,
                                            u64 limit) {
    report(call, (struct fault){.kind = kind, .size = size, .limit = limit}, NULL);
}

static const char *entry_of(u32 stack) {
    const u64 *frames;
    enum entry entry;
    stack_frames(stack, &frames, &entry);
    return entry <= ENTRY_DELETE_ARRAY ? entry_names[entry] : "";
}

static void say_what_happened(const struct fault *fault) {
    const char *kind = kind_names[fault->kind];
    long long offset = fault->address - fault->block;
    if (fault->kind == FAULT_RECORDS)
        say("%s: the guard's own records were overwritten", kind);
    else if (fault->kind == FAULT_LARGE_ALLOCATION)
        say("%s: a request for %llu bytes is above max-allocation=%llu", kind, fault->size,
            fault->limit);
    else if (fault->kind == FAULT_HEAP_LIMIT)
        say("%s: a block of %llu bytes took the heap above heap-limit=%llu", kind, fault->size,
            fault->limit);
    else if (fault->kind == FAULT_MISMATCHED_FREE)
        say("%s: %s of a block of %llu bytes from %s", kind, entry_of(fault->detected), fault->size,
            entry_of(fault->allocated));
    else if (!fault->block)
        say("%s: %s of %#llx, which is not in the heap", kind, entry_of(fault->detected),
            fault->address);
    else
        say("%s: %s at offset %lld of a %sblock of %llu bytes at %#llx", kind,
            fault->access == ACCESS_NONE  ? entry_of(fault->detected)
            : fault->access & ACCESS_READ ? "read"
                                          : "write",
            offset, fault->freed ? "freed " : "", fault->size, fault->block);
}

static void say_fault(const struct fault *fault) {
    say_what_happened(fault);
    u64 microseconds = (fault->time - guard.started) / 1000;
    say("  in thread %u, %llu.%06llu s after the start", fault->thread, microseconds / 1000000,
        microseconds % 1000000);
    say_stack("detected", fault->detected);
    say_stack("freed", fault->freed);
    say_stack("allocated", fault->allocated);
}

void tell_news(void) {
    static bool told_of_fences;
    int saved = errno;
    bool must_halt = thread.must_halt,
         speaks = !guard.traced || guard.settings.log[0] || log_callback;
    u64 serial = thread.halt_serial;
    thread.has_news = thread.must_halt = false;
    thread.halt_serial = 0;
    for (struct fault *fault = guard.faults; speaks && fault < guard.faults + faults_kept();
         fault++)
        if (LOAD(fault->count) && REPLACE(fault->printed, false, true))
            say_fault(fault);
    if (guard.fences_ran_out && REPLACE(told_of_fences, false, true)) {
        if (speaks)
            say("too many blocks are live to fence them all; the others get redzones only");
        link_note(NOTE_REMARK, REMARK_UNFENCED, 0, NULL, 0, false);
    }
    if (serial)
        say("halting at allocation %llu", serial);
    link_hold_for_debugger();
    if (must_halt || serial)
        halt();
    errno = saved;
}
