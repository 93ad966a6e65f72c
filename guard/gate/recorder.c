/* The gate of `memtrace attach --inject`: writes every call, with its stack, to the ring. */
#include "gate.h"

#include "../recorder/stacks.h"
#include "libraries.h"

enum { NOTE_LIBRARY = NOTE_OWN };
enum { STACK_WORDS = 1 << 22, LARGEST_STACK = 16 << 20, WARMING_CALLS = 1 << 25 };
enum { MOST_DELAY_TICKS = 2048, SLOTS_TO_FETCH_AHEAD = 16 };

/* memtrace/capture/gate/inject.py writes these. */
struct settings {
    u64 longest_lane, ticks_agree, depth;
    u64 id_offset; /* of the thread's id from its thread pointer */
    u64 main_thread, main_stack_top;
    u64 program_start, program_end, program_table;
    const volatile struct loader *loader;
} gate_settings;

/* When the ring is full the gate goes off, and the stubs pass it by. memtrace turns it on by way
 * of WARMING, in which calls are followed but not recorded, so that none is half seen. */
enum state { OFF, WARMING, ON };
WIPED_ON_FORK enum state gate_filter;
WIPED_ON_FORK struct thread gate_threads[1 << THREAD_BITS];

extern struct ring gate_ring;
static struct writer writer;
static union {
    struct stacks stacks;
    u8 room[sizeof(struct stacks) + STACK_WORDS * 8];
} store;
static u32 table_readers, libraries_told;

struct walk_context {
    struct thread *thread;
    u64 sp;
    bool reads_tables;
};

static u64 page_end(u64 address) {
    return (address | (PAGE - 1)) + 1;
}

/* A thread's control block lies at the top of its stack, except for the main thread's. */
HOT u64 own_stack_top(void) {
    u64 pointer = thread_pointer();
    return page_end(pointer == gate_settings.main_thread ? gate_settings.main_stack_top : pointer);
}

/* What is readable all the way up to the top is the thread's own stack, which stays mapped. */
COLD void explore_stack(struct thread *thread, u64 sp) {
    u64 top = own_stack_top();
    if (top - sp > LARGEST_STACK || sp < thread->stack_floor)
        return;
    for (u64 page = page_end(sp); page < (thread->stack_low ?: top); page += PAGE)
        if (!page_is_readable(page)) {
            thread->stack_floor = page_end(page);
            return;
        }
    thread->stack_low = page_end(sp) - PAGE;
}

/* Any other memory, a coroutine's stack included, is checked anew in each walk. */
HOT u64 recorder_readable_end(void *context, u64 address) {
    const struct walk_context *walk = context;
    u64 low = walk->thread->stack_low, top = own_stack_top();
    if (LIKELY(low && low <= address && address < top))
        return top;
    bool is_near = page_end(address) == page_end(walk->sp);
    return is_near || page_is_readable(address) ? page_end(address) : 0;
}

static u64 recorder_unwind_table(void *context, u64 address) {
    struct walk_context *walk = context;
    struct walk_memory memory = {.context = context};
    const volatile struct loader *loader = gate_settings.loader;
    if (gate_settings.program_start <= address && address < gate_settings.program_end)
        return gate_settings.program_table;
    if (!loader)
        return 0;
    if (!walk->reads_tables)
        ADD(table_readers, 1);
    walk->reads_tables = true;
    if (loader->state == LOADER_DELETING)
        return 0;
    return table_in_module(&memory, nearest_library(&memory, (void *)loader, address), address);
}

COLD struct lane *claim_any_lane(struct thread *thread, u32 id) {
    if (!gate_settings.longest_lane)
        return NULL;
    if (!LOAD(writer.ring)) { /* threads that race here store the same values */
        store.stacks.capacity = STACK_WORDS;
        store.stacks.depth = gate_settings.depth;
        writer_open(&writer, &gate_ring,
                    (struct writer_options){.longest_lane = gate_settings.longest_lane,
                                            .ticks_agree = gate_settings.ticks_agree});
    }
    struct lane *lane = writer_claim(&writer, id);
    if (lane)
        return thread->lane = lane;
    writer_drop(&writer, &writer.lanes[0]);
    return NULL;
}

HOT struct lane *claim_lane(struct thread *thread) {
    u32 id = *(const u32 *)(thread_pointer() + gate_settings.id_offset) ?: 1;
    if (UNLIKELY(thread->id != id)) /* a new thread has taken over the thread pointer */
        thread->id = id, thread->stack_low = thread->stack_floor = 0;
    struct lane *lane = thread->lane;
    return LIKELY(lane && lane_claim(lane, id)) ? lane : claim_any_lane(thread, id);
}

/* Busy threads can outrun the reader, above all when they share its processor. From a quarter full,
 * an event takes longer by up to MOST_DELAY_TICKS, whatever the reader does. */
HOT void ease_off(const struct lane *lane) {
    u64 unread = lane->head - LOAD(lane->shared->tail), slots = lane->mask + 1;
    if (LIKELY(unread < slots / 4) || unread > slots)
        return;
    u64 delay = (unread - slots / 4) * MOST_DELAY_TICKS / (slots - slots / 4);
    for (u64 start = ticks(); ticks() - start < delay;)
        __builtin_ia32_pause();
}

/* The block is `call->address`. It is read at the last moment, so that no copy of it is spilled to
 * the stack, where it could hide a leak. */
static void record(struct thread *thread, const struct call *call, u8 kind, u64 size) {
    if (UNLIKELY(LOAD(gate_filter) != ON)) {
        if (++thread->missed % WARMING_CALLS == 0) /* memtrace may have died meanwhile */
            REPLACE(gate_filter, WARMING, OFF);
        return;
    }
    struct lane *lane = claim_lane(thread);
    if (UNLIKELY(!lane))
        return;
    if (LIKELY(writer_reserve(&writer, lane, 1))) {
        const struct hook *hook = call->hook;
        struct walk_context walk = {thread, (u64)&call->return_address, false};
        struct frame frame = {call->return_address, walk.sp + 8, call->saved[hook->slots[1]]};
        if (UNLIKELY(walk.sp < thread->stack_low || !thread->stack_low))
            explore_stack(thread, walk.sp);
        u32 stack = stacks_capture(&store.stacks, lane, &frame, hook->tag, &walk);
        if (UNLIKELY(walk.reads_tables))
            ADD(table_readers, -1);
        u32 number = stacks_publish(&store.stacks, stack, &writer, lane);
        /* The reader takes higher bits, as in a wild pointer, for damage to the ring. */
        u64 address = LOAD(call->address) << 8 >> 8;
        writer_event(&writer, lane, kind, hook->family, address, size, number);
        /* The next claim of the lane would otherwise wait for the stores to the ring. */
        __asm__(
            "prefetchw %0" ::"m"(lane->slots[(lane->head + SLOTS_TO_FETCH_AHEAD) & lane->mask]));
        ease_off(lane);
    } else {
        STORE(gate_filter, OFF);
    }
    lane_release(lane);
}

/* The loader's lock is held, so its list is stable. New libraries are at the end. */
static void tell_libraries(struct lane *lane) {
    u32 count = 0;
    for (const struct library *each = gate_settings.loader->first; each; each = each->next) {
        if (++count <= libraries_told || !each->path)
            continue;
        u32 length = 0;
        while (length < NOTE_MAX_BYTES && ((const volatile char *)each->path)[length])
            length++;
        writer_note(&writer, lane, NOTE_LIBRARY, each->bias, each->dynamic, each->path, length);
    }
    libraries_told = count;
    writer_event(&writer, lane, EVENT_LIBRARIES, 0, 0, 0, 0);
}

COLD void on_loader_change(struct thread *thread) {
    const volatile struct loader *loader = gate_settings.loader;
    if (!loader || loader->state == LOADER_ADDING)
        return;
    if (loader->state == LOADER_DELETING) {
        /* Let other threads finish with the tables before those are unmapped. */
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        for (u32 spins = 0; LOAD(table_readers) && spins < 1 << 22; spins++)
            __builtin_ia32_pause();
        return;
    }
    struct lane *lane = thread && LOAD(gate_filter) != OFF ? claim_lane(thread) : NULL;
    if (lane) {
        tell_libraries(lane);
        lane_release(lane);
    }
    stacks_invalidate(&store.stacks);
}

/* Calls inside an allocator function are not recorded. Those inside a C++ operator are, unless
 * they are about the same block: a new-handler frees, and an exception is itself allocated. */
int gate_before(struct call *call) {
    struct thread *thread = own_thread();
    read_arguments(call);
    if (UNLIKELY(call->hook->is_loader)) {
        on_loader_change(thread);
        return GO_ON;
    }
    if (UNLIKELY(!thread)) {
        writer_drop(&writer, &writer.lanes[0]);
        return GO_ON;
    }
    if ((!call->address && !allocates(call)) || is_nested(thread, call))
        return GO_ON;
    if (call->address)
        record(thread, call, allocates(call) ? EVENT_RESIZE_BEGIN : EVENT_FREE, 0);
    if (call->hook->is_operator && allocates(call))
        call->seal = thread->recorded;
    else
        become_outer(thread, call, !call->hook->is_operator);
    return GO_WRAP;
}

int gate_after(struct call *call) {
    struct thread *thread = own_thread();
    if (UNLIKELY(!thread))
        return GO_ON;
    bool is_new = call->hook->is_operator && allocates(call);
    if (!is_new)
        stop_being_outer(thread, call);
    if (!allocates(call))
        return GO_ON;
    u64 block = new_block(call);
    if (is_new && thread->recorded != call->seal && thread->last_recorded == ~block)
        return GO_ON;
    if (UNLIKELY(call->hook->returns_string) && block)
        while (((const volatile char *)block)[call->size++])
            ;
    thread->recorded++, thread->last_recorded = ~block;
    if (call->address && !block && call->size) {
        record(thread, call, EVENT_RESIZE_FAILED, 0);
    } else if (call->address || block) {
        u8 kind = call->address ? EVENT_RESIZE_END : EVENT_ALLOCATE;
        call->address = block;
        record(thread, call, kind, call->size);
    }
    return GO_ON;
}
