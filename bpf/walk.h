/* One step of the x86-64 stack walk, for BPF and for code inside the target.
 * memtrace/binary/unwind.py makes the rules. Before including this, define
 *     static int walk_read(struct walk_memory *memory, u64 address, u64 *word)
 * which returns 0 if the word cannot be read. */
#ifndef MEMTRACE_WALK_H
#define MEMTRACE_WALK_H

#include "event.h"

#define WALK_INLINE static inline __attribute__((always_inline))

/* A rule says how to leave the frame that a return address belongs to.
 * Bits 0-2: kind. Bits 3-12: words below the frame address at which rbp is saved, 0 if it is not.
 * Bits 13-31: an offset in words. */
enum rule_kind {
    RULE_UNKNOWN,   /* not looked up yet */
    RULE_FROM_SP,   /* frame address = rsp + offset */
    RULE_FROM_BP,   /* frame address = rbp + offset */
    RULE_REALIGNED, /* frame address = *(rbp - offset), and the caller's rbp is at *rbp */
    RULE_SIGNAL,    /* rsp points at the ucontext of the interrupted code */
    RULE_OUTERMOST,
    RULE_GUESS, /* no unwind table covers the code: try the frame pointer */
    RULE_UNSUPPORTED,
};

#define RULE(kind, offset_words, saved_bp_words)                                                   \
    ((u32)(kind) | (u32)(saved_bp_words) << 3 | (u32)(offset_words) << 13)

enum { UCONTEXT_BP = 120, UCONTEXT_SP = 160, UCONTEXT_IP = 168, GUESS_REACH = 1 << 20 };

/* `ip` is a return address; the instruction that it stands for holds the byte at ip - 1. */
struct frame {
    u64 ip, sp, bp;
};

enum step { STEP_MOVED, STEP_ENDED, STEP_CUT };

WALK_INLINE enum step walk_step(struct walk_memory *memory, struct frame *frame, u32 rule) {
    u64 offset = (u64)(rule >> 13) * 8, saved_bp = (u64)(rule >> 3 & 1023) * 8;
    u64 base = 0, bp_slot = 0;
    switch (rule & 7) {
    case RULE_FROM_SP:
        base = frame->sp + offset;
        break;
    case RULE_FROM_BP:
        base = frame->bp + offset;
        break;
    case RULE_REALIGNED:
        if (!walk_read(memory, frame->bp - offset, &base))
            return STEP_CUT;
        bp_slot = frame->bp;
        break;
    case RULE_GUESS:
        if (frame->bp - frame->sp > GUESS_REACH || frame->bp & 7)
            return STEP_CUT;
        base = frame->bp + 16;
        bp_slot = frame->bp;
        break;
    case RULE_SIGNAL:
        base = frame->sp;
        if (!walk_read(memory, base + UCONTEXT_BP, &frame->bp) ||
            !walk_read(memory, base + UCONTEXT_SP, &frame->sp) ||
            !walk_read(memory, base + UCONTEXT_IP, &frame->ip))
            return STEP_CUT;
        frame->ip++; /* an interrupted instruction has not run yet */
        return STEP_MOVED;
    case RULE_OUTERMOST:
        return STEP_ENDED;
    default:
        return STEP_CUT;
    }
    if (saved_bp)
        bp_slot = base - saved_bp;
    if (base <= frame->sp || (bp_slot && !walk_read(memory, bp_slot, &frame->bp)) ||
        !walk_read(memory, base - 8, &frame->ip))
        return STEP_CUT;
    frame->sp = base;
    return frame->ip ? STEP_MOVED : STEP_ENDED;
}

WALK_INLINE u64 walk_mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ull;
    return hash ^ hash >> 32;
}

/* The rule cache is an array of buckets. An entry is one word, so that it cannot be seen half
 * written: the low half of the key above the rule. A new seed makes every older entry stale. */
enum { RULE_WAYS = 4, RULE_BUCKET_BITS = 16 };

struct rule_bucket {
    u64 entries[RULE_WAYS];
};

WALK_INLINE u64 rule_key(u64 seed, u64 ip) {
    return walk_mix(seed, ip);
}

WALK_INLINE u32 rule_bucket_index(u64 key) {
    return key >> (64 - RULE_BUCKET_BITS);
}

WALK_INLINE u32 rule_in_bucket(const volatile struct rule_bucket *bucket, u64 key) {
    for (int way = 0; way < RULE_WAYS; way++) {
        u64 entry = bucket->entries[way];
        if (entry >> 32 == (u32)key)
            return (u32)entry;
    }
    return RULE_UNKNOWN;
}

#endif
