/* Under --fence the guard sees SIGSEGV first, and the program's own handler gets all the rest. */
#include <signal.h>
#include <ucontext.h>

#include "guard.h"

enum { PAGE_FAULT_WRITE = 2, PAGE_FAULT_FETCH = 16 };

extern int __sigaction(int number, const struct sigaction *action, struct sigaction *old);

static bool intercepting;
static struct sigaction programs_action;

static void change_mask(int how, int number) {
    u64 mask = 1ull << (number - 1);
    system_call(__NR_rt_sigprocmask, how, (long)&mask, 0, sizeof mask);
}

static void send_to_self(int number) {
    long self = system_call(__NR_gettid, 0, 0, 0, 0);
    system_call(__NR_tgkill, system_call(__NR_getpid, 0, 0, 0, 0), self, number, 0);
}

/* SIGTRAP dumps core, and a debugger can continue from it. */
void halt(void) {
    change_mask(SIG_UNBLOCK, SIGTRAP);
    send_to_self(SIGTRAP);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    bool is_fault = info->si_code > 0;
    if (is_fault && !(registers[REG_ERR] & PAGE_FAULT_FETCH) &&
        fence_explains((u64)info->si_addr, registers[REG_ERR] & PAGE_FAULT_WRITE,
                       registers[REG_RIP], registers[REG_RSP], registers[REG_RBP]))
        return;
    struct sigaction action = programs_action;
    if (action.sa_handler == SIG_IGN && !is_fault)
        return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        __sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        if (!is_fault) /* a fault repeats itself */
            send_to_self(number);
        return;
    }
    if (action.sa_flags & SA_RESETHAND)
        programs_action.sa_handler = SIG_DFL;
    action.sa_sigaction(number, info, context);
}

static int intercept(const struct sigaction *wanted) {
    struct sigaction ours = *wanted;
    ours.sa_sigaction = on_fault;
    ours.sa_flags = (wanted->sa_flags & ~SA_RESETHAND) | SA_SIGINFO;
    /* Only the mask's first word has a meaning. The rest is stack garbage, and could hide a leak.
     */
    programs_action =
        (struct sigaction){.sa_sigaction = wanted->sa_sigaction, .sa_flags = wanted->sa_flags};
    programs_action.sa_mask.__val[0] = wanted->sa_mask.__val[0];
    return __sigaction(SIGSEGV, &ours, NULL);
}

void signals_start(void) {
    struct sigaction inherited;
    __sigaction(SIGSEGV, NULL, &inherited);
    intercepting = !intercept(&inherited);
}

/* A child of vfork that resets its handlers must leave its parent's alone. */
static bool is_intercepted(int number) {
    return number == SIGSEGV && call_is_possible() && intercepting;
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!is_intercepted(number))
        return NEXT(sigaction)(number, action, old);
    struct sigaction previous = programs_action;
    int result = action ? intercept(action) : 0;
    if (old)
        *old = previous;
    return result;
}

static sighandler_t set_fault_handler(sighandler_t handler, int flags) {
    sighandler_t previous = programs_action.sa_handler;
    return intercept(&(struct sigaction){.sa_handler = handler, .sa_flags = flags}) ? SIG_ERR
                                                                                    : previous;
}

EXPORT sighandler_t signal(int number, sighandler_t handler) {
    return is_intercepted(number) ? set_fault_handler(handler, SA_RESTART)
                                  : NEXT(signal)(number, handler);
}

/* What `signal` means in strict ISO C. */
EXPORT sighandler_t __sysv_signal(int number, sighandler_t handler) {
    return is_intercepted(number) ? set_fault_handler(handler, SA_RESETHAND | SA_NODEFER)
                                  : NEXT(__sysv_signal)(number, handler);
}

/* A fault while SIGSEGV is blocked kills the process with no word of why. */
static const sigset_t *sparing_faults(int how, const sigset_t *mask, sigset_t *copy) {
    if (!intercepting || !mask || how == SIG_UNBLOCK)
        return mask;
    *copy = *mask;
    sigdelset(copy, SIGSEGV);
    return copy;
}

EXPORT int sigprocmask(int how, const sigset_t *mask, sigset_t *old) {
    sigset_t copy;
    return NEXT(sigprocmask)(how, sparing_faults(how, mask, &copy), old);
}

EXPORT int pthread_sigmask(int how, const sigset_t *mask, sigset_t *old) {
    sigset_t copy;
    return NEXT(pthread_sigmask)(how, sparing_faults(how, mask, &copy), old);
}

/* These are called in signal handlers, where dlsym is not safe. */
__attribute__((constructor)) static void find_wrapped_functions(void) {
    sigaction(SIGINT, NULL, NULL);
    sigprocmask(SIG_BLOCK, NULL, NULL);
    pthread_sigmask(SIG_BLOCK, NULL, NULL);
}
