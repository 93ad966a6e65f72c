/* Entering and leaving the guard. A thread holds one of the ring's lanes meanwhile, and that is
 * the only lock: it never waits for a particular one, so a signal handler may allocate too. */
#include <sys/single_threaded.h>

#include "uninit.h"

__thread struct thread thread;

enum { YIELDS_BEFORE_DOUBT = 2000, YIELDS_BEFORE_GIVING_UP = 20000 };

/* A holder that died, or left a signal handler by longjmp, never releases its lane. */
static bool is_abandoned(u32 owner) {
    return owner == thread.id || system_call(__NR_tgkill, guard.pid, owner, 0, 0) == -ESRCH;
}

static void give_way(u32 tries) {
    if (tries < 50)
        system_call(__NR_sched_yield, 0, 0, 0, 0);
    else
        sleep_microseconds(100);
}

static __attribute__((noinline)) struct lane *claim_slowly(void) {
    start_if_needed();
    if (thread.holds_all_lanes)
        return lane_enlist(&guard.writer, __builtin_ctzll(~thread.interrupted_lanes | 1ull << 63));
    for (u32 tries = 0;; give_way(tries++)) {
        bool doubt = tries > YIELDS_BEFORE_DOUBT;
        if (LOAD(guard.all_lanes_owner) && !doubt)
            continue;
        if ((thread.lane = writer_claim(&guard.writer, thread.id)))
            return thread.lane;
        struct lane *lane = &guard.writer.lanes[tries % RING_LANES];
        u32 owner = LOAD(lane->owner);
        if (doubt && owner && is_abandoned(owner) && REPLACE(lane->owner, owner, thread.id))
            return thread.lane = lane_enlist(&guard.writer, tries % RING_LANES);
    }
}

/* A signal handler ends before the code that it interrupted goes on, so it needs no atomics. */
HOT bool claim(struct lane *lane) {
    if (!__libc_single_threaded)
        return lane_claim(lane, thread.id);
    if (LOAD(lane->owner))
        return false;
    lane->owner = thread.id;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    return true;
}

/* Without a caller there is no stack. */
FAST void call_begin(struct call *call, const struct caller *caller, enum entry entry) {
    struct lane *lane = thread.lane;
    if (UNLIKELY(!guard.ready || !lane || !claim(lane)))
        lane = claim_slowly();
    *call = (struct call){.lane = lane, .shard = &guard.shards[lane->index]};
    if (caller && LIKELY(!uninit.skips_stacks))
        stack_capture(call, caller->ip, (u64)(caller + 1), caller->bp, entry);
}

FAST void call_end(struct call *call) {
    if (UNLIKELY(thread.holds_all_lanes))
        return;
    lane_release(call->lane);
    if (UNLIKELY(thread.has_news))
        tell_news();
}

/* False in a child of vfork, which borrows its parent's heap. */
bool call_is_possible(void) {
    start_if_needed();
    return system_call(__NR_getpid, 0, 0, 0, 0) == guard.pid;
}

/* Keeps all other threads out of the guard, for a fork or a look at the whole heap. */
void claim_all_lanes(void) {
    start_if_needed();
    for (u32 tries = 0, owner; !REPLACE(guard.all_lanes_owner, 0, thread.id); give_way(tries++))
        if ((owner = LOAD(guard.all_lanes_owner)) && is_abandoned(owner))
            REPLACE(guard.all_lanes_owner, owner, 0);
    thread.interrupted_lanes = 0;
    for (u32 index = 0; index < RING_LANES; index++) {
        struct lane *lane = &guard.writer.lanes[index];
        for (u32 tries = 0; !lane_claim(lane, thread.id); give_way(tries++)) {
            u32 owner = LOAD(lane->owner);
            /* A signal handler has interrupted its holder: this one, or one that never returns. */
            if (owner == thread.id || tries > YIELDS_BEFORE_GIVING_UP) {
                thread.interrupted_lanes |= 1ull << index;
                break;
            }
            if (owner && is_abandoned(owner) && REPLACE(lane->owner, owner, thread.id))
                break;
        }
    }
    thread.holds_all_lanes = true;
}

void release_all_lanes(void) {
    thread.holds_all_lanes = false;
    for (u32 index = 0; index < RING_LANES; index++)
        if (!(thread.interrupted_lanes >> index & 1))
            lane_release(&guard.writer.lanes[index]);
    STORE(guard.all_lanes_owner, 0);
    if (thread.has_news)
        tell_news();
}
