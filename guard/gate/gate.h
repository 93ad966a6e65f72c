/* The gate: what a patched allocator function jumps to. It uses no libc, lock, thread-local
 * variable or vector register. All of its state starts as zeros, which means "do nothing". */
#ifndef MEMTRACE_GATE_H
#define MEMTRACE_GATE_H

#include "../recorder/system.h"
#include "layout.h"

#pragma GCC visibility push(hidden)

enum { NO_ARGUMENT = -1 };

/* One patched function; its stub follows. memtrace/capture/gate/stubs.py writes these. */
struct hook {
    u64 enter, threads, filter; /* addresses in the gate, for the stub */
    u64 resume;                 /* the moved prologue, which goes on in the function */
    u64 borrowed_return;        /* 0, or see entry.S */
    u64 frame_bytes;
    u8 slots[6];                              /* where in call.saved rbx, rbp and r12 to r15 go */
    signed char address, size, count, result; /* positions of arguments */
    u8 family, tag;
    bool is_operator : 1; /* C++'s, which may run the program's own code */
    bool hides_inner : 1; /* may return only a part of a block that it gets by a nested call */
    bool is_loader : 1;
    bool rounds_to_page : 1;
    bool returns_string : 1;
};

/* The gate's stack frame. Only the part from `hook` on lasts while the function runs. */
struct call {
    u64 r10, rax, arguments_reversed[6], r11;
    const struct hook *hook;
    u64 next, size, address;
    u64 *result;
    const struct call *outer;
    u64 seal;
    u64 saved[6];
    u64 return_address;
};

/* The stubs use the first three fields of a thread's home slot, whichever thread owns it. */
struct thread {
    _Alignas(1 << THREAD_SHIFT) u64 countdown;
    u64 last_sp, missed;
    u64 owner;                   /* a thread pointer */
    const struct call *outer[2]; /* of the heap, and of pools, which may get blocks from the heap */
    u64 random;
    u64 recorded, last_recorded;
    u64 id, stack_low, stack_floor;
    struct lane *lane;
};

#define LIES_AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
LIES_AT(hook, threads, HOOK_THREADS);
LIES_AT(hook, filter, HOOK_FILTER);
LIES_AT(hook, borrowed_return, HOOK_BORROWED_RETURN);
LIES_AT(hook, frame_bytes, HOOK_FRAME_BYTES);
LIES_AT(hook, slots, HOOK_SLOTS);
LIES_AT(call, r11, CALL_R11);
LIES_AT(call, hook, CALL_HOOK);
LIES_AT(call, next, CALL_NEXT);
LIES_AT(call, size, CALL_SIZE);
LIES_AT(call, address, CALL_ADDRESS);
LIES_AT(call, saved, CALL_SAVED);
LIES_AT(call, return_address, CALL_BYTES);
LIES_AT(thread, last_sp, THREAD_LAST_SP);
LIES_AT(thread, missed, THREAD_MISSED);
_Static_assert(sizeof(struct hook) == HOOK_BYTES, "hook");

/* A forked child gets zeros here, so it does nothing until memtrace has set it up. */
#define WIPED_ON_FORK __attribute__((section(".bss.wiped")))

extern struct thread gate_threads[1 << THREAD_BITS];

/* The sampler and the recorder each define these. They return a GO_ value. */
int gate_before(struct call *call);
int gate_after(struct call *call);

HOT u64 thread_pointer(void) {
    u64 pointer;
    __asm__("mov %%fs:0, %0" : "=r"(pointer));
    return pointer;
}

HOT u32 home_index(void) {
    return (u32)thread_pointer() * THREAD_SPREAD >> (32 - THREAD_BITS);
}

/* NULL if the table is full. A slot is never given up, but thread pointers are reused. */
HOT struct thread *own_thread(void) {
    u64 pointer = thread_pointer();
    for (u32 index = home_index(), last = index + 128; index < last; index++) {
        struct thread *thread = &gate_threads[index & ((1 << THREAD_BITS) - 1)];
        u64 owner = LOAD(thread->owner);
        if (LIKELY(owner == pointer) || (!owner && REPLACE(thread->owner, 0, pointer)))
            return thread;
    }
    return NULL;
}

HOT u64 argument(const struct call *call, int position) {
    return position == NO_ARGUMENT ? 0 : call->arguments_reversed[5 - position];
}

HOT bool allocates(const struct call *call) {
    return call->hook->size != NO_ARGUMENT || call->hook->returns_string;
}

HOT void read_arguments(struct call *call) {
    const struct hook *hook = call->hook;
    call->next = hook->resume;
    call->address = argument(call, hook->address);
    call->result = (u64 *)argument(call, hook->result);
    call->size = argument(call, hook->size);
    if (hook->count != NO_ARGUMENT &&
        __builtin_mul_overflow(call->size, argument(call, hook->count), &call->size))
        call->size = -1ull;
    if (UNLIKELY(hook->rounds_to_page) && call->size % PAGE)
        call->size += PAGE - call->size % PAGE;
}

/* 0 if the function failed. */
HOT u64 new_block(const struct call *call) {
    if (call->hook->result == NO_ARGUMENT)
        return call->rax;
    return (int)call->rax || !call->result ? 0 : *call->result;
}

/* An allocator's calls of itself are near on the stack. A signal frame alone is larger. */
HOT bool is_just_below(u64 inner, u64 outer) {
    return outer - inner - 1 < 1024;
}

/* A frame that was left by longjmp has no way to say so, but its seal is soon overwritten. */
HOT u64 seal_of(const struct call *call) {
    return (u64)call ^ 0xa5c3a5c3a5c3a5c3;
}

HOT const struct call **outer_of(struct thread *thread, const struct call *call) {
    return &thread->outer[call->hook->family == FAMILY_POOL];
}

HOT void become_outer(struct thread *thread, struct call *call, bool hides_all) {
    call->outer = *outer_of(thread, call);
    call->seal = seal_of(call) ^ !hides_all;
    STORE(*outer_of(thread, call), call);
}

HOT void stop_being_outer(struct thread *thread, struct call *call) {
    STORE(*outer_of(thread, call), call->outer);
    call->seal = 0;
}

/* Whether this call is part of one that is being counted already. */
HOT bool is_nested(struct thread *thread, const struct call *call) {
    const struct call *outer = *outer_of(thread, call);
    if (LIKELY(!is_just_below((u64)call, (u64)outer)))
        return false;
    u64 difference = outer->seal ^ seal_of(outer);
    return difference == 0 || (difference == 1 && outer->address == call->address);
}

#endif
