/* Walks a user stack, and sends it to the reader the first time that it is seen. */
#ifndef MEMTRACE_STACK_H
#define MEMTRACE_STACK_H

#include "shared.h"

enum { COPIED_PAGES = 8 };

/* A read costs much the same at any size, and a walk goes upwards. So each read takes the rest of
 * its page, but no more: the next may be missing. */
struct walk_memory {
    u64 start, size;
    u64 words[PAGE_BYTES / 8];
};

/* What an earlier probe has read is stale. */
INLINE void forget_reads(struct walk_memory *memory) {
    memory->size = 0;
}

INLINE int walk_read(struct walk_memory *memory, u64 address, u64 *word) {
    u64 offset = address - memory->start;
    if (offset >= memory->size) {
        u64 start = address & -8, size = PAGE_BYTES - start % PAGE_BYTES;
        memory->start = start, memory->size = size, offset = 0;
        if (bpf_probe_read_user(memory->words, size, (void *)start)) {
            forget_reads(memory);
            return 0;
        }
    }
    *word = memory->words[offset / 8 % (PAGE_BYTES / 8)];
    return 1;
}

#include "walk.h"

struct stack_record {
    struct record_head head;
    struct frame frame;    /* where the walk stands */
    struct frame hijacked; /* an outer call whose return address a return probe has replaced */
    u64 addresses[DEPTH];
};

struct page_record {
    struct record_head head;
    u64 address;
    u8 bytes[PAGE_BYTES];
};

/* Too large for the BPF stack, and a CPU's own memory is not safe from preemption. */
struct walker {
    struct walk_memory memory;
    struct stack_record stack;
};

INLINE void copy_pages(struct stack_record *stack) {
    for (int index = 0; index < COPIED_PAGES; index++) {
        /* As the ring fills, the outer pages go first, and then the copies as a whole. */
        if (ring_is_fuller_than(MAP(STACKS), index < 2 ? 12 : 4))
            return;
        struct page_record *page = bpf_ringbuf_reserve(MAP(STACKS), sizeof *page, 0);
        if (!page)
            return;
        page->head = (struct record_head){.id = stack->head.id, .type = RECORD_PAGE};
        page->address = (stack->frame.sp & -PAGE_BYTES) + index * PAGE_BYTES;
        if (bpf_probe_read_user(page->bytes, PAGE_BYTES, (void *)page->address))
            bpf_ringbuf_discard(page, BPF_RB_NO_WAKEUP);
        else
            bpf_ringbuf_submit(page, BPF_RB_NO_WAKEUP);
    }
}

INLINE int send_stack(struct stack_record *stack, u64 wakeup) {
    u64 size = sizeof *stack - sizeof stack->addresses + 8 * stack->head.count;
    return size <= sizeof *stack && !bpf_ringbuf_output(MAP(STACKS), stack, size, wakeup);
}

/* The caller has set the stack's frame, slot and function. Returns its id, or 0 if it was lost.
 * An id is even, except for a stack that the reader has to finish: that one is odd and unique. */
INLINE u64 identify_stack(struct slot *slot, struct walker *walker) {
    struct stack_record *stack = &walker->stack;
    u64 seed = slot->seed;
    stack->head.id = walk_mix(seed, stack->head.function);
    stack->head.type = RECORD_CUT_STACK;
    for (int depth = 0; depth < DEPTH; depth++) {
        if (stack->frame.sp == stack->hijacked.sp)
            stack->frame.ip = stack->hijacked.ip;
        stack->addresses[depth] = stack->frame.ip;
        stack->head.count = depth + 1;
        stack->head.id = walk_mix(stack->head.id, stack->frame.ip);

        u64 key = rule_key(seed, stack->frame.ip);
        struct rule_bucket *bucket = element(MAP(RULES), rule_bucket_index(key));
        u32 rule = bucket ? rule_in_bucket(bucket, key) : RULE_UNKNOWN;
        if (rule == RULE_UNKNOWN) {
            stack->head.type = RECORD_UNFINISHED_STACK;
            break;
        }
        enum step step = walk_step(&walker->memory, &stack->frame, rule);
        if (step == STEP_ENDED)
            stack->head.type = RECORD_STACK;
        if (step != STEP_MOVED)
            break;
    }

    if (stack->head.type == RECORD_UNFINISHED_STACK) {
        stack->head.id = walk_mix(bpf_get_current_pid_tgid() << 32, bpf_ktime_get_ns()) | 1;
        copy_pages(stack);
        if (slot->flags & SLOT_PATIENT)
            hold_thread();
        return send_stack(stack, BPF_RB_FORCE_WAKEUP) ? stack->head.id : 0;
    }
    u64 id = stack->head.id &= ~1ull;
    u64 *sent = element(MAP(SENT_STACKS), id >> (64 - SENT_STACK_BITS));
    if (sent && *sent != id) {
        if (!send_stack(stack, BPF_RB_NO_WAKEUP))
            return 0;
        *sent = id;
        if (slot->flags & SLOT_PATIENT && ring_is_fuller_than(MAP(STACKS), 2))
            hold_thread();
    }
    return id;
}

#endif
