/* The guard's start, and what it does at fork and exit. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "guard.h"

#define LAYOUT_VERSION 0x316472617567ull

extern void *__libc_stack_end, *__dso_handle;
extern int __cxa_thread_atexit_impl(void (*function)(void *), void *argument, void *library);

struct guard guard;
EXPORT struct guard *const memtrace_guard_state = &guard;

/* Memory for one allocation that libc makes on the guard's behalf, which must not be counted. */
void *loan;
bool lending;

static bool exit_is_handled;

/* The first allocation may come before libc has set `environ`. */
static char **environment_at_start(void) {
    long *arguments = __libc_stack_end;
    return environ ?: (char **)(arguments + *arguments + 2);
}

static void start_program(void) {
    /* A setuid program that links the guard takes no orders from its caller. */
    char **environment = getauxval(AT_SECURE) ? NULL : environment_at_start();
    const char *link = environment_value(environment, "MEMTRACE_LINK");
    guard.traced = link;
    guard.started = monotonic_ns();
    guard.range_count = 1; /* the first is the ring's */
    add_range((u64)&guard, (u64)(&guard + 1));
    settings_read(environment_value(environment, "MEMTRACE_GUARD"));
    system_call(__NR_madvise, (long)&guard.ready, (char *)(&guard + 1) - (char *)&guard.ready,
                MADV_WIPEONFORK, 0);
    stacks_start();
    if (guard.settings.fence)
        fence_start();
    guard.version = LAYOUT_VERSION;
    if (link) {
        exec_start(environment);
        link_open(link, 0);
    } else {
        say("the guard is checking process %u", guard.pid);
    }
}

static void start_child(u32 parent) {
    guard.forks++;
    guard.errors = guard.fault_count = 0;
    memset(guard.faults, 0, sizeof guard.faults[0] * (guard.faults[0].count ? MOST_FAULTS : 0));
    for (u32 index = 1; index < RING_LANES; index++)
        if (guard.shards[index].allocations | guard.shards[index].frees)
            guard.writer.last_lane = index;
    thread.holds_all_lanes = false;
    thread.lane = NULL;
    if (guard.traced) {
        stacks_restart(true);
        link_open(NULL, parent);
    }
}

/* Also notices a fork that ran no handlers, such as _Fork or a plain system call. */
void start_if_needed(void) {
    if (LIKELY(LOAD(guard.ready) && thread.id))
        return;
    thread.id = system_call(__NR_gettid, 0, 0, 0, 0);
    if (!LOAD(guard.ready) && REPLACE(guard.starter, 0, thread.id)) {
        int saved = errno;
        u64 all_signals = -1, mask;
        system_call(__NR_rt_sigprocmask, SIG_BLOCK, (long)&all_signals, (long)&mask, sizeof mask);
        u32 parent = guard.pid;
        guard.pid = system_call(__NR_getpid, 0, 0, 0, 0);
        parent ? start_child(parent) : start_program();
        STORE(guard.ready, true);
        mask &= ~(guard.settings.fence << (SIGSEGV - 1));
        system_call(__NR_rt_sigprocmask, SIG_SETMASK, (long)&mask, 0, sizeof mask);
        errno = saved;
    }
    while (!LOAD(guard.ready) && guard.starter != thread.id)
        system_call(__NR_sched_yield, 0, 0, 0, 0);
}

static void before_fork(void) {
    link_note(NOTE_FORK, 0, 0, NULL, 0, false);
    claim_all_lanes();
}

static void in_child(void) {
    if (guard.ready && thread.holds_all_lanes) /* the kernel does not know MADV_WIPEONFORK */
        memset(&guard.ready, 0, (char *)(&guard + 1) - (char *)&guard.ready);
    start_if_needed();
}

/* The heap goes at exit and at exec. A forked child that execs answers only for what it used. */
void check_before_leaving(const struct caller *caller, bool inherited_too) {
    struct call call;
    claim_all_lanes();
    call_begin(&call, caller, ENTRY_NONE);
    check_heap(&call, 0, inherited_too);
    call_end(&call);
    release_all_lanes();
}

/* Without ptrace, memtrace scans the process while it waits here, and needs its registers. */
static __attribute__((noinline)) void wait_for_scan(int status) {
    u64 registers[9];
    __asm__ volatile("lea 0(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0);"
                     "mov %%rbx, 24(%0); mov %%r12, 32(%0); mov %%r13, 40(%0); mov %%r14, 48(%0);"
                     "mov %%r15, 56(%0); mov %%fs:0, %%rax; mov %%rax, 64(%0)"
                     :
                     : "D"(registers)
                     : "rax", "memory");
    link_note(NOTE_EXIT, status & 255, 0, registers, sizeof registers, !link_has_stops());
}

static void finish(int status, bool runtime_is_done) {
    if (!call_is_possible() || exit_is_handled)
        return;
    exit_is_handled = true;
    if (!guard.traced && runtime_is_done)
        free_runtime_blocks();
    check_before_leaving(NULL, true);
    if (guard.traced)
        wait_for_scan(status);
    else
        say_summary();
}

static void at_exit(int status, void *unused) {
    (void)unused;
    finish(status, true);
}

static void at_quick_exit_too(void) {
    finish(0, false);
}

EXPORT void _exit(int status) {
    finish(status, false);
    for (;;)
        system_call(__NR_exit_group, status, 0, 0, 0);
}

EXPORT void _Exit(int status) {
    _exit(status);
}

static void as_exit_begins(void *unused) {
    (void)unused;
    keep_stderr_for_exit();
}

/* This runs before libc registers the loader's exit handler, so at_exit runs after that, and so
 * after every destructor. The main thread's destructors, in turn, run before any exit handler. */
__attribute__((constructor)) static void set_up(void) {
    start_if_needed();
    pthread_atfork(before_fork, release_all_lanes, in_child);
    on_exit(at_exit, NULL);
    at_quick_exit(at_quick_exit_too);
    libraries_start();
    rivals_start();
    if (!guard.traced) {
        static u64 memory[8];
        loan = memory, lending = true;
        __cxa_thread_atexit_impl(as_exit_begins, NULL, &__dso_handle);
        lending = false;
    }
}
