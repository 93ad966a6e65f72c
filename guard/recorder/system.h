/* The recorder's x86-64 and Linux parts. No libc is called, so errno is never touched. */
#ifndef MEMTRACE_RECORDER_SYSTEM_H
#define MEMTRACE_RECORDER_SYSTEM_H

#include <asm/errno.h>
#include <asm/unistd.h>
#include <stdbool.h>
#include <stddef.h>

#include "../../bpf/event.h"

#define HOT static inline __attribute__((always_inline))
#define COLD static __attribute__((noinline, unused))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_ACQ_REL)
#define REPLACE(place, old, new) __sync_bool_compare_and_swap(&(place), old, new)

enum { PAGE = 4096 };

/* Returns the negated error number on failure. */
HOT long system_call(long number, long first, long second, long third, long fourth) {
    register long r10 __asm__("r10") = fourth;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third), "r"(r10)
                     : "rcx", "r11", "memory");
    return number;
}

HOT u64 ticks(void) {
    return __builtin_ia32_rdtsc();
}

/* Without the fence, the processor may read the counter before earlier loads have finished. */
HOT u64 ordered_ticks(void) {
    __asm__ volatile("lfence" : : : "memory");
    return ticks();
}

HOT u64 monotonic_ns(void) {
    long time[2] = {0, 0};
    system_call(__NR_clock_gettime, 1, (long)time, 0, 0);
    return time[0] * 1000000000ull + time[1];
}

HOT void sleep_microseconds(long count) {
    long time[2] = {0, count * 1000};
    system_call(__NR_nanosleep, (long)time, 0, 0, 0);
}

/* Unlike kill, this counts a process that nobody has waited for yet. */
COLD bool has_exited(u32 pid) {
    int process = system_call(__NR_pidfd_open, pid, 0, 0, 0);
    if (process < 0)
        return process == -ESRCH;
    int readable[2] = {process, 1}; /* a struct pollfd */
    bool exited = system_call(__NR_poll, (long)readable, 1, 0, 0) > 0;
    system_call(__NR_close, process, 0, 0, 0);
    return exited;
}

/* The kernel copies the signal mask in before it rejects the invalid operation. */
HOT bool page_is_readable(u64 address) {
    u64 page = address & -(u64)PAGE;
    return page && system_call(__NR_rt_sigprocmask, -1, page, 0, 8) == -EINVAL;
}

#endif
