/* The gate of `memtrace sample`: picks blocks by a Poisson process over the bytes allocated, and
 * passes those, and later their frees, through the markers. It makes no system call. */
#include "gate.h"

enum { BUCKET_SLOTS = 8, FIRST_BUCKET_BITS = 9, LEVELS = 5 };
enum { BUCKETS = ((1 << 2 * LEVELS) - 1) / 3 << FIRST_BUCKET_BITS };

/* memtrace sets the first two and reads the third. */
u64 gate_sample_bytes, gate_seed, gate_overflows;

WIPED_ON_FORK struct thread gate_threads[1 << THREAD_BITS];

/* Counts the sampled blocks near an address, so that a stub can rule most frees out. Neighbours
 * share a cache line, which a hash would not give. */
u32 gate_filter[1 << FILTER_BITS];

/* The sampled blocks. A level is four times the one before and is used only where that is full, so
 * few pages are touched. Addresses are inverted, so that no scan takes them for pointers. */
static u64 buckets[BUCKETS][BUCKET_SLOTS];
static u32 last_level;

static u32 *filter_of(u64 address) {
    return &gate_filter[address >> FILTER_GRAIN_BITS & ((1 << FILTER_BITS) - 1)];
}

static u64 *bucket_of(u64 address, u32 level) {
    u32 bits = FIRST_BUCKET_BITS + 2 * level;
    u64 first = ((1 << bits) - (1 << FIRST_BUCKET_BITS)) / 3;
    return buckets[first + (address * 0x9e3779b97f4a7c15ull >> (64 - bits))];
}

static bool replace_slot(u64 address, u32 level, u64 old, u64 new) {
    u64 *bucket = bucket_of(address, level);
    for (int slot = 0; slot < BUCKET_SLOTS; slot++)
        if (LOAD(bucket[slot]) == old && REPLACE(bucket[slot], old, new))
            return true;
    return false;
}

static bool remember(u64 address) {
    for (u32 level = 0; level < LEVELS; level++) {
        if (!replace_slot(address, level, 0, ~address))
            continue;
        for (u32 last; (last = LOAD(last_level)) < level;)
            REPLACE(last_level, last, level);
        ADD(*filter_of(address), 1);
        return true;
    }
    ADD(gate_overflows, 1);
    return false;
}

/* True only once for each sample, however deeply the functions that free it are nested. */
static bool forget(u64 address) {
    u32 *filter = filter_of(address), count = LOAD(*filter);
    for (u32 level = 0; count && level <= LOAD(last_level); level++) {
        if (!replace_slot(address, level, ~address, 0))
            continue;
        /* It can be 0 if memtrace has reset the gate under this thread. */
        while ((count = LOAD(*filter)) && !REPLACE(*filter, count, count - 1))
            ;
        return true;
    }
    return false;
}

static u64 next_random(struct thread *home) {
    const u64 step = 0x9e3779b97f4a7c15ull;
    u64 bits = gate_seed + (u64)home * step * step + ++home->random * step; /* SplitMix64 */
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return bits ^ bits >> 31;
}

/* An exponential variate, rounded up. The logarithm comes by squaring, with 24 bits of fraction. */
static u64 next_distance(struct thread *home) {
    const u64 ln2 = 0xb17217f8; /* with 32 bits of fraction */
    u64 uniform = next_random(home) | 1;
    int zeros = __builtin_clzll(uniform);
    u64 mantissa = uniform << zeros >> 32, minus_log2 = (u64)(zeros + 1) << 24;
    for (u64 bit = 1 << 23; bit; bit >>= 1) {
        mantissa = mantissa * mantissa >> 31;
        if (mantissa >> 32)
            mantissa >>= 1, minus_log2 -= bit;
    }
    return ((unsigned __int128)(minus_log2 * ln2) * gate_sample_bytes >> 56) + 1;
}

static bool is_picked(struct thread *home, u64 size) {
    u64 countdown = home->countdown ?: next_distance(home);
    home->countdown = countdown > size ? countdown - size : next_distance(home);
    return countdown <= size;
}

/* The stubs keep no depth, so a block that passes two patched functions gets two draws. Only the
 * inner one counts: each stub leaves its stack pointer, by which the outer call knows. A function
 * that hides its inner calls always comes here, so there the outer draw can be the one. */
int gate_before(struct call *call) {
    read_arguments(call);
    if (call->address && forget(call->address)) {
        call->next = (u64)call->hook + 2 * HOOK_BYTES; /* the stub again, for realloc's draw */
        return GO_MARK;
    }
    if (!allocates(call) || !gate_sample_bytes)
        return GO_ON;
    struct thread *home = &gate_threads[home_index()], *thread = own_thread() ?: home;
    bool picked = is_picked(home, call->size);
    home->last_sp = (u64)&call->return_address;
    if (is_nested(thread, call) || !(picked || call->hook->hides_inner))
        return GO_ON;
    if (call->hook->hides_inner)
        become_outer(thread, call, true);
    if (!picked)
        call->size = 0;
    return GO_WRAP;
}

int gate_after(struct call *call) {
    struct thread *home = &gate_threads[home_index()];
    u64 sp = (u64)&call->return_address;
    if (call->hook->hides_inner)
        stop_being_outer(own_thread() ?: home, call);
    else if (is_just_below(home->last_sp, sp))
        return GO_ON;
    call->address = new_block(call);
    if (!call->size || !call->address || !remember(call->address))
        return GO_ON;
    call->size |= (u64)call->hook->tag << 56; /* one marker serves all functions */
    return GO_MARK;
}
