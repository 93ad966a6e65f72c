/* What the guard says at exit when no memtrace is reading. */
#include <sys/stat.h>

#include "census.h"

enum { SITES_SHOWN = 20, NAPS_FOR_THREADS = 20 };

extern void __libc_freeres(void);
extern void cxx_freeres(void) __asm__("_ZN9__gnu_cxx9__freeresEv") __attribute__((weak));

/* A thread that has been joined is listed for a moment longer. */
static bool is_only_thread(void) {
    for (int naps = 0; naps < NAPS_FOR_THREADS; naps++) {
        struct stat tasks;
        if (!stat("/proc/self/task", &tasks) && tasks.st_nlink == 3)
            return true;
        sleep_microseconds(250);
    }
    return false;
}

/* The C and C++ runtimes give up their own blocks on request, if nobody can use them any more. */
void free_runtime_blocks(void) {
    if (!is_only_thread())
        return;
    if (cxx_freeres)
        cxx_freeres();
    __libc_freeres();
}

static u64 by_stack(const struct counted *block) {
    return block->record.allocated;
}

void say_summary(void) {
    struct census census = {0};
    census_take(&census);
    say("process %u: %llu error%s, %llu allocation%s, %llu free%s", guard.pid,
        COUNTED(guard.errors), COUNTED(census.calls.allocations), COUNTED(census.calls.frees));
    say("peak %ld bytes, %ld with padding", guard.peak, guard.padded_peak);
    say("%llu block%s still allocated, %ld bytes", COUNTED(census.room), guard.live);
    census_group(&census, by_stack);
    for (u64 index = 0; index < census.count && index < SITES_SHOWN; index++) {
        say("  %llu bytes in %llu block%s allocated at", census.blocks[index].bytes,
            COUNTED(census.blocks[index].count));
        say_stack(NULL, census.blocks[index].record.allocated);
    }
    if (census.count > SITES_SHOWN)
        say("  and blocks from %llu more places", census.count - SITES_SHOWN);
    census_discard(&census);
}
