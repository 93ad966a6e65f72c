/* The recorder's stack walk, with what it needs to know of this process. */
#include <pthread.h>
#include <sys/resource.h>

#include "guard.h"
#include "recorder/stacks.h"

extern void *__libc_stack_end;

enum { DEEPEST_STACK = 1 << 30, MOST_STACK_WORDS = 1 << 27 };

static struct stacks *stacks;
static u32 reader_epoch; /* stacks sent before it went to the parent's reader */
static u64 main_stack_low, main_stack_high;

static u64 limit_of(int resource, u64 most) {
    struct rlimit limit;
    return !getrlimit(resource, &limit) && limit.rlim_cur < most ? limit.rlim_cur : most;
}

void stacks_start(void) {
    main_stack_high = round_up((u64)__libc_stack_end, PAGE);
    main_stack_low = main_stack_high - limit_of(RLIMIT_STACK, DEEPEST_STACK);
    u64 room = limit_of(RLIMIT_DATA, limit_of(RLIMIT_AS, -1));
    u64 words = room / 256 < MOST_STACK_WORDS ? room / 256 : MOST_STACK_WORDS;
    while (!(stacks = map_private(sizeof *stacks + words * 8)) && words > PAGE)
        words /= 4;
    if (!stacks) {
        say("the guard has too little address space to start; raise the limit of `ulimit -v`");
        system_call(__NR_exit_group, 125, 0, 0, 0);
    }
    stacks->capacity = words;
    stacks->depth = guard.settings.depth;
    guard.stack_words = stacks->words;
}

void stacks_restart(bool new_reader) {
    stacks_invalidate(stacks);
    if (new_reader)
        reader_epoch = stacks->epoch;
}

static u64 recorder_unwind_table(void *context, u64 address) {
    (void)context;
    struct dl_find_object found;
    return _dl_find_object((void *)address, &found) ? 0 : (u64)found.dlfo_eh_frame;
}

/* A thread's descriptor lies at the top of its stack, and a guard page below it ends the search. */
static bool is_on_own_stack(u64 address) {
    if (address - main_stack_low < main_stack_high - main_stack_low) {
        if (address < (u64)&address || !page_is_readable(address))
            return false;
        thread.stack_high = main_stack_high;
        thread.stack_low = address & -(u64)PAGE;
        return true;
    }
    if (!thread.stack_high && thread.id != guard.pid)
        thread.stack_low = thread.stack_high = round_up(pthread_self(), PAGE);
    if (thread.stack_high == main_stack_high || thread.stack_high - address > DEEPEST_STACK)
        return false;
    while (address < thread.stack_low && thread.stack_low != thread.stack_floor) {
        if (page_is_readable(thread.stack_low - PAGE))
            thread.stack_low -= PAGE;
        else
            thread.stack_floor = thread.stack_low;
    }
    return address - thread.stack_low < thread.stack_high - thread.stack_low;
}

static __attribute__((noinline)) u64 readable_end_elsewhere(bool is_stack, u64 address) {
    struct block block;
    if (block_at(address, &block) && block.record->state == BLOCK_LIVE &&
        address - block.start < block.end - block.start && !block.span->fenced && is_stack &&
        address - (u64)&block < 4 * PAGE)
        return block.end; /* a coroutine runs on this block */
    if (is_stack && is_on_own_stack(address))
        return thread.stack_high;
    return page_is_readable(address) ? round_up(address + 1, PAGE) : 0;
}

/* `context` is the stack pointer at which the walk starts. */
HOT u64 recorder_readable_end(void *context, u64 address) {
    if (LIKELY(address - thread.stack_low < thread.stack_high - thread.stack_low))
        return thread.stack_high;
    return readable_end_elsewhere(address - ((u64)context - 8) < PAGE, address);
}

FAST void stack_capture(struct call *call, u64 ip, u64 sp, u64 bp, enum entry entry) {
    call->stack =
        stacks_capture(stacks, call->lane, &(struct frame){ip, sp, bp}, entry, (void *)sp);
    if (guard.writer.ring)
        call->number = stacks_publish(stacks, call->stack, &guard.writer, call->lane);
}

/* An id from a record may have been overwritten. */
static struct stack *checked(u32 id) {
    bool valid = id <= stacks->used && stack_at(stacks, id)->depth <= STACK_DEPTH &&
                 stack_at(stacks, id)->number <= stacks->count;
    return stack_at(stacks, valid ? id : 0);
}

/* A stack is not sent again after a dlclose: the reader knows what its addresses meant then. */
u32 stack_number(struct call *call, u32 id) {
    struct stack *stack = checked(id);
    return stack->sent > reader_epoch ? stack->number
                                      : stack_send(stack, stacks->epoch, &guard.writer, call->lane);
}

u32 stack_frames(u32 id, const u64 **frames, enum entry *entry) {
    struct stack *stack = checked(id);
    *frames = stack->frames;
    *entry = stack->tag;
    return stack->depth;
}
