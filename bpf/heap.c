/* The one program behind every uprobe. A probe's cookie says what it sits on. */
#include "thread.h"

enum role { ROLE_ALLOCATE, ROLE_FREE, ROLE_RESIZE, ROLE_LOADER };
enum place { AT_ENTRY, AFTER_RETURN, AT_RET_INSTRUCTION };

/* Arguments are numbered from 1; 0 means that the function has no such argument. */
union probe {
    u64 cookie;
    struct {
        u64 slot : 16, generation : 8, function : 16, place : 2, role : 2, family : 3;
        u64 pointer_argument : 3, size_argument : 3, count_argument : 3, result_argument : 3;
        u64 awaits_return : 1, throws : 1, rounds_to_page : 1, returns_string : 1;
    };
};

/* An allocator calls its own entry points from close by. A signal frame is larger than this. */
enum { NESTING_REACH = 1280 };

INLINE u64 argument(const u64 *arguments, u64 number) {
    return arguments[number & 7];
}

/* Linux 6.1 forgets a bound that was tested on a copy, so hide the test from the compiler. */
INLINE struct call *call_at(struct thread *thread, u64 index) {
    __asm__ volatile("" : "+r"(index));
    return &thread->calls[index % MOST_NESTED_CALLS];
}

INLINE struct call *innermost_call(struct thread *thread) {
    u32 index = thread->depth - 1;
    return index < MOST_NESTED_CALLS ? call_at(thread, index) : 0;
}

/* Drop the calls that were left by an exception or a longjmp. */
INLINE struct call *innermost_call_at(struct thread *thread, u64 sp) {
    for (int round = 0; round < MOST_NESTED_CALLS; round++) {
        struct call *call = innermost_call(thread);
        if (!call || call->caller.sp >= sp)
            break;
        thread->depth--;
    }
    return innermost_call(thread);
}

INLINE int layer(union probe probe) {
    return probe.family < FAMILY_POOL ? 0 : probe.family;
}

/* Only the outermost call counts. But a pool's calls to malloc are a layer of their own, and a
 * function that throws runs the program's new-handler. */
INLINE int is_part_of(struct call *outer, union probe probe, u64 sp, u64 pointer) {
    union probe outer_probe = {outer->probe};
    if (probe.family == FAMILY_MAPPING && layer(outer_probe) == 0)
        return 1;
    if (layer(probe) != layer(outer_probe) || (outer_probe.throws && !outer->old_block))
        return 0;
    return outer->caller.sp - sp < NESTING_REACH || (pointer && pointer == outer->old_block);
}

INLINE u64 requested_size(union probe probe, const u64 *arguments) {
    u64 size = argument(arguments, probe.size_argument);
    if (probe.count_argument) {
        u64 count = argument(arguments, probe.count_argument);
        /* A product that wraps round to 0 must not look like a request to free. */
        size = size && count && !(size * count) ? -1 : size * count;
    }
    return probe.rounds_to_page ? (size + PAGE_BYTES - 1) & -PAGE_BYTES : size;
}

/* These two fill in the event and the walk's first frame, and return whether there is an event. */

INLINE int on_entry(struct pt_regs *registers, union probe probe, struct slot *slot,
                    struct thread *thread, struct event *event) {
    const u64 arguments[8] = {0,
                              registers->di,
                              registers->si,
                              registers->dx,
                              registers->cx,
                              registers->r8,
                              registers->r9};
    struct frame caller = {.sp = registers->sp + 8, .bp = registers->bp};
    u64 pointer = argument(arguments, probe.pointer_argument);
    if (probe.role == ROLE_FREE && !pointer)
        return 0;
    if (thread->slot != probe.slot) {
        thread->slot = probe.slot;
        thread->depth = 0;
    }
    struct call *outer = innermost_call_at(thread, caller.sp);
    if (outer && is_part_of(outer, probe, caller.sp, pointer))
        return 0;
    if (outer && outer->caller.sp == caller.sp && ((union probe){outer->probe}).throws)
        thread->depth--; /* it threw, or it jumped here */
    /* Reads are dear, and a return probe is told the return address. */
    if (pointer || probe.throws || layer(probe))
        walk_read(&thread->walker.memory, registers->sp, &caller.ip);
    thread->walker.stack.frame = caller;
    thread->walker.stack.hijacked = outer && outer->caller.ip ? outer->caller : (struct frame){};

    event->size = requested_size(probe, arguments);
    if (probe.awaits_return) {
        u32 index = thread->depth;
        if (index >= MOST_NESTED_CALLS) {
            __sync_fetch_and_add(&slot->lost, 1);
            return 0;
        }
        *call_at(thread, index) = (struct call){
            caller, probe.cookie, event->size, pointer, argument(arguments, probe.result_argument),
            0};
        thread->depth++;
    }
    event->address = pointer;
    event->family = probe.family;
    event->kind = probe.role == ROLE_FREE     ? EVENT_FREE
                  : probe.role == ROLE_RESIZE ? EVENT_RESIZE_BEGIN
                                              : EVENT_ALLOCATE;
    thread->walker.stack.head.function = probe.function;
    return pointer != 0;
}

INLINE int on_return(struct pt_regs *registers, union probe here, struct thread *thread,
                     struct event *event) {
    u64 sp = registers->sp + (here.place == AT_RET_INSTRUCTION ? 8 : 0);
    struct call *call = thread->slot == here.slot ? innermost_call_at(thread, sp) : 0;
    if (!call || call->caller.sp != sp)
        return 0;
    thread->depth--;
    union probe probe = {call->probe};
    if (probe.role == ROLE_FREE)
        return 0;

    u64 block = registers->ax;
    if (call->result_address) {
        int failed = (u32)block;
        block = 0;
        if (!failed)
            bpf_probe_read_user(&block, sizeof block, (void *)call->result_address);
    }
    if (block == -1ull) /* MAP_FAILED */
        block = 0;
    struct call *outer = innermost_call(thread);
    if (outer && layer(probe) == layer((union probe){outer->probe}))
        outer->inner_block = block;
    if (!call->caller.ip)
        call->caller.ip = registers->ip;
    thread->walker.stack.frame = call->caller;
    thread->walker.stack.hijacked = outer && outer->caller.ip ? outer->caller : (struct frame){};
    thread->walker.stack.head.function = probe.function;

    int failed_resize = call->old_block && !block && call->size;
    event->address = failed_resize ? call->old_block : block == call->inner_block ? 0 : block;
    event->size = call->size;
    if (probe.returns_string) { /* a longer string counts as this long */
        long length =
            bpf_probe_read_user_str(thread->walker.memory.words, PAGE_BYTES, (void *)block);
        event->size = length > 0 ? length : 0;
    }
    event->family = probe.family;
    event->kind = failed_resize     ? EVENT_RESIZE_FAILED
                  : call->old_block ? EVENT_RESIZE_END
                                    : EVENT_ALLOCATE;
    return event->address || call->old_block;
}

/* The thread waits while memtrace reads the new layout and probes any allocator in it. */
INLINE void on_loader(struct slot *slot, struct event *event) {
    int changing = 0;
    bpf_probe_read_user(&changing, sizeof changing, (void *)slot->loader_state);
    if (changing)
        return;
    event->kind = EVENT_LIBRARIES;
    send_event(slot, event);
    hold_thread();
}

int on_probe(struct pt_regs *registers) {
    union probe probe = {bpf_get_attach_cookie(registers)};
    struct slot *slot = element(MAP(SLOTS), probe.slot);
    if (!slot || !(slot->flags & SLOT_ENABLED))
        return 0;
    /* A return counts through whichever probe tells of it first. */
    if (probe.place == AT_ENTRY && slot->generation != probe.generation)
        return 0;
    u64 ids = bpf_get_current_pid_tgid();
    struct event event = {.thread = ids, .detail = probe.slot};
    if (probe.role == ROLE_LOADER) {
        on_loader(slot, &event);
        return 0;
    }

    u32 process = ids >> 32;
    if (probe.place == AT_ENTRY && !slot->process)
        slot->process = process;
    struct thread *thread = probe.place == AT_ENTRY ? this_thread(ids) : known_thread(ids);
    if (!thread) {
        /* Some kernels run a return probe in every process that has one on the same function. */
        if (probe.place == AT_ENTRY || slot->process == process)
            __sync_fetch_and_add(&slot->lost, 1);
        return 0;
    }
    if (!(probe.place == AT_ENTRY ? on_entry(registers, probe, slot, thread, &event)
                                  : on_return(registers, probe, thread, &event)))
        return 0;

    thread->walker.stack.head.slot = probe.slot;
    event.stack = identify_stack(slot, &thread->walker);
    send_event(slot, &event);
    if (slot->flags & SLOT_HOLDS_FREES && probe.place == AT_ENTRY)
        hold_thread();
    return 0;
}
