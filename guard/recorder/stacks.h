/* Walks the calling thread's stack, keeps each distinct stack once, and sends it to the reader
 * once. It takes no lock and about half a kilobyte of stack. All state starts as zeros, and stays
 * valid in a forked child. */
#ifndef MEMTRACE_RECORDER_STACKS_H
#define MEMTRACE_RECORDER_STACKS_H

#include "unwind_table.h"
#include "writer.h"

/* The includer defines this: the address of .eh_frame_hdr in the module that holds `address`, or 0.
 * The answer is remembered until stacks_invalidate. */
static u64 recorder_unwind_table(void *context, u64 address);

enum {
    STACK_DEPTH = 256,
    USUAL_STACK_DEPTH = 64,
    STACK_CHAIN_BITS = 16,
    RULE_BUCKET_SHIFT = 2, /* one process needs a smaller cache than BPF keeps */
    TRAIL_CHAIN_BITS = 12,
    TRAIL_WORDS = 1 << 16,
    TRAIL_TRIES = 8,
};

struct stack {
    u64 hash;
    u32 next;   /* in its chain */
    u32 number; /* counts from 1; what events carry */
    u32 sent;   /* the epoch in which it was sent, plus one */
    u16 depth;
    u8 tag; /* the includer's: which function was called */
    bool cut;
    u64 frames[];
};

/* The words of the stack that decided a walk. If they are unchanged, so is its result, and
 * comparing them is several times as fast as walking, where each load waits for the one before. */
struct trail {
    u64 ip, sp, bp; /* bp is 0 if it played no part */
    u64 highest;
    u32 stack, next;
    u16 length;
    u8 tag;
    struct trail_word {
        const u64 *place;
        u64 value;
    } words[];
};

/* One for each lane. */
struct walker {
    u32 epoch, used;
    u64 frames[STACK_DEPTH];
    u32 chains[1 << TRAIL_CHAIN_BITS];
    u64 trails[TRAIL_WORDS];
};

/* Map this with room to spare behind it, and set `capacity`. A stack's id is its index in `words`.
 * Id 0 is an empty stack with number 0, which stands in when the room is used up. */
struct stacks {
    u32 capacity; /* of `words` */
    u32 depth;    /* the most frames to keep, up to STACK_DEPTH; 0 for the usual */
    u32 epoch;
    _Alignas(64) u32 used;
    u32 count;
    _Alignas(64) u32 chains[1 << STACK_CHAIN_BITS];
    struct rule_bucket rules[1 << (RULE_BUCKET_BITS - RULE_BUCKET_SHIFT)];
    struct walker walkers[RING_LANES];
    u64 words[];
};

HOT struct stack *stack_at(struct stacks *stacks, u32 id) {
    return (struct stack *)&stacks->words[id];
}

/* Call when code was unloaded or the reader is new: rules are derived, and stacks sent, afresh. */
HOT void stacks_invalidate(struct stacks *stacks) {
    ADD(stacks->epoch, 1);
}

COLD u32 learn_rule(struct rule_bucket *bucket, u64 key, u64 ip, void *context) {
    struct walk_memory memory = {.context = context};
    u64 table = recorder_unwind_table(context, ip - 1);
    u32 rule = table ? unwind_table_rule(&memory, table, ip - 1) : RULE_GUESS;
    for (int way = RULE_WAYS - 1; way; way--)
        STORE(bucket->entries[way], LOAD(bucket->entries[way - 1]));
    STORE(bucket->entries[0], key << 32 | rule);
    return rule;
}

/* Two threads may add the same stack at once, which only wastes a number. */
HOT u32 stacks_intern(struct stacks *stacks, const u64 *frames, u32 depth, u64 hash, u8 tag,
                      bool cut) {
    hash = walk_mix(hash, tag * 2 + cut);
    u32 *chain = &stacks->chains[hash >> (64 - STACK_CHAIN_BITS)];
    for (u32 id = LOAD(*chain); id; id = stack_at(stacks, id)->next)
        if (stack_at(stacks, id)->hash == hash)
            return id;

    const u32 header = sizeof(struct stack) / 8, margin = RING_LANES * (header + STACK_DEPTH);
    if (LOAD(stacks->used) + header + margin > stacks->capacity)
        return 0;
    u32 id = header + ADD(stacks->used, header + depth);
    struct stack *stack = stack_at(stacks, id);
    stack->hash = hash, stack->depth = depth, stack->tag = tag, stack->cut = cut;
    stack->number = ADD(stacks->count, 1) + 1;
    for (u32 index = 0; index < depth; index++)
        ((volatile u64 *)stack->frames)[index] = frames[index];
    do
        stack->next = LOAD(*chain);
    while (!REPLACE(*chain, stack->next, id));
    return id;
}

COLD void walker_forget(struct walker *walker, u32 epoch) {
    for (u32 index = 0; walker->used && index < 1 << TRAIL_CHAIN_BITS; index++)
        ((volatile u32 *)walker->chains)[index] = 0;
    walker->epoch = epoch;
    walker->used = 0;
}

COLD u32 stacks_walk(struct stacks *stacks, struct walker *walker, u32 *chain,
                     const struct frame *start, u8 tag, void *context) {
    if (walker->used + (sizeof(struct trail) + 32 * STACK_DEPTH) / 8 >= TRAIL_WORDS)
        walker_forget(walker, walker->epoch);
    struct trail *trail = (struct trail *)&walker->trails[walker->used + 1];
    struct trail_word *word = trail->words;
    struct walk_memory memory = {.context = context};
    struct frame frame = *start;
    /* Most functions use rbp for data, so a saved rbp joins the trail only once a rule needs it. */
    u64 bp_place = 0, first_bp = 0, hash = 0, seed = walker->epoch * 0x9e3779b97f4a7c15ull;
    bool bp_is_first = true, repeatable = true;
    enum step step = STEP_MOVED;
    u32 depth = 0, most = stacks->depth ?: USUAL_STACK_DEPTH;
    while (step == STEP_MOVED && depth < most) {
        walker->frames[depth++] = frame.ip;
        hash = walk_mix(hash, frame.ip);
        u64 key = rule_key(seed, frame.ip);
        struct rule_bucket *bucket = &stacks->rules[rule_bucket_index(key) >> RULE_BUCKET_SHIFT];
        u32 rule = rule_in_bucket(bucket, key);
        if (UNLIKELY(!rule))
            rule = learn_rule(bucket, key, frame.ip, context);
        u32 kind = rule & 7;
        if (kind == RULE_OUTERMOST || kind == RULE_UNSUPPORTED) {
            step = kind == RULE_OUTERMOST ? STEP_ENDED : STEP_CUT;
            break;
        }
        if (kind != RULE_FROM_SP) {
            if (bp_is_first)
                first_bp = frame.bp;
            else if (bp_place)
                *word++ = (struct trail_word){(const u64 *)bp_place, frame.bp};
            bp_place = 0;
            repeatable &= kind == RULE_FROM_BP || kind == RULE_GUESS;
        }
        step = walk_step(&memory, &frame, rule);
        repeatable &= step != STEP_CUT;
        *word++ = (struct trail_word){(const u64 *)memory.last, frame.ip};
        if (rule >> 3 & 1023 || kind == RULE_GUESS)
            bp_place = memory.previous, bp_is_first = false;
    }
    u32 id = stacks_intern(stacks, walker->frames, depth, hash, tag, step != STEP_ENDED);
    if (repeatable) {
        *trail = (struct trail){start->ip, start->sp,           first_bp, frame.sp, id,
                                *chain,    word - trail->words, tag};
        *chain = walker->used + 1;
        walker->used = (u64 *)word - walker->trails;
    }
    return id;
}

/* Words are compared in the order of the walk, so none is read that a walk would not read. */
HOT bool trail_holds(const struct trail *trail) {
    const struct trail_word *word = trail->words, *end = word + trail->length;
    for (; word < end; word++)
        if (*word->place != word->value)
            return false;
    return true;
}

/* Returns the id of the stack whose innermost frame is `start`. The lane must be claimed. */
HOT u32 stacks_capture(struct stacks *stacks, const struct lane *lane, const struct frame *start,
                       u8 tag, void *context) {
    struct walker *walker = &stacks->walkers[lane->index];
    u32 epoch = LOAD(stacks->epoch);
    if (UNLIKELY(walker->epoch != epoch))
        walker_forget(walker, epoch);
    u64 key = (start->ip + start->sp * 0x10001) * 0x9e3779b97f4a7c15ull;
    u32 *chain = &walker->chains[key >> (64 - TRAIL_CHAIN_BITS)], *link = chain;
    u64 readable_end = recorder_readable_end(context, start->sp - 8);
    for (int tries = 0; *link && tries < TRAIL_TRIES; tries++) {
        u32 found = *link;
        struct trail *trail = (struct trail *)&walker->trails[found];
        if (trail->ip == start->ip && trail->sp == start->sp && trail->tag == tag &&
            (!trail->bp || trail->bp == start->bp) && trail->highest <= readable_end &&
            trail_holds(trail)) {
            if (tries)
                *link = trail->next, trail->next = *chain, *chain = found;
            return trail->stack;
        }
        link = &trail->next;
    }
    return stacks_walk(stacks, walker, chain, start, tag, context);
}

COLD u32 stack_send(struct stack *stack, u32 epoch, struct writer *writer, struct lane *lane) {
    if (!stack->number || !writer_note(writer, lane, NOTE_STACK, stack->tag * 2 + stack->cut,
                                       stack->number, stack->frames, stack->depth * 8))
        return 0;
    STORE(stack->sent, epoch + 1); /* only now may another lane refer to it */
    return stack->number;
}

/* Returns the number by which the reader knows a stack, having sent it if need be. */
HOT u32 stacks_publish(struct stacks *stacks, u32 id, struct writer *writer, struct lane *lane) {
    struct stack *stack = stack_at(stacks, id);
    u32 epoch = LOAD(stacks->epoch);
    return LIKELY(LOAD(stack->sent) == epoch + 1) ? stack->number
                                                  : stack_send(stack, epoch, writer, lane);
}

#endif
