/* Each line loses one block, after doing what the line names. */
#define _GNU_SOURCE
#include "serve.h"
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

void *volatile sink;

__attribute__((noipa)) static void lose(void) {
    sink = malloc(4000);
    sink = NULL;
}

__attribute__((noipa)) static void *churn(void *pairs) {
    for (long pair = 0; pair < (long)pairs; pair++) {
        void *volatile block = malloc(40);
        free(block);
    }
    return NULL;
}

/* Calls malloc from code without unwind tables, with a frame pointer that leads off the stack. */
static char *stack_end;
static void allocate_from_generated_code(void) {
    static const unsigned char code[] = {0x55, 0x48, 0x89, 0xd5, 0xff, 0xd6, 0x5d, 0xc3};
    void *(*call)(size_t, void *, void *) = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(call, code, sizeof code);
    for (long offset = -64; offset < 8192; offset += 4)
        free(call(40, malloc, stack_end + offset));
}

/* The stacks shrink, so that memory which an earlier walk could read is gone. */
static void run_coroutines(void) {
    char *area = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t size = 32768; size >= 8192; size -= 4096) {
        ucontext_t caller, coroutine;
        getcontext(&coroutine);
        stack_end = area + 4096 + size;
        mprotect(area, 4096, PROT_NONE);
        munmap(stack_end, 4096);
        coroutine.uc_stack = (stack_t){.ss_sp = area + 4096, .ss_size = size};
        coroutine.uc_link = &caller;
        makecontext(&coroutine, allocate_from_generated_code, 0);
        swapcontext(&caller, &coroutine);
    }
}

/* Sizes that the interrupted code does not use keep glibc's thread cache consistent. */
static volatile long handled;
static void allocate_in_handler(int number) {
    (void)number;
    void *volatile block = malloc(900);
    free(block);
    handled++;
}

static void churn_under_signals(void) {
    allocate_in_handler(0), churn((void *)1);
    signal(SIGALRM, allocate_in_handler);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50}, {0, 50}}, NULL);
    churn((void *)200000);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    printf("handled %ld\n", handled - 1);
}

static void run_threads(void) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
    for (int round = 0; round < 200; round++) {
        pthread_t thread;
        pthread_create(&thread, &small, churn, (void *)50);
        pthread_join(thread, NULL);
    }
}

static void kill_on_call(int number) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code}))
        abort();
}

static void work(const char *line) {
    long number;
    char name[64];
    if (sscanf(line, "churn %ld", &number) == 1)
        churn((void *)number);
    else if (sscanf(line, "forbid %ld", &number) == 1)
        kill_on_call(number);
    else if (!strcmp(line, "coroutines\n"))
        run_coroutines();
    else if (!strcmp(line, "signals\n"))
        churn_under_signals();
    else if (!strcmp(line, "threads\n"))
        run_threads();
    else if (!strcmp(line, "chroot\n") && chroot("."))
        abort();
    else if (!strcmp(line, "lock\n") && mlockall(MCL_CURRENT | MCL_FUTURE))
        abort();
    else if (sscanf(line, "load %63s", name) == 1 && !dlopen(name, RTLD_NOW))
        abort();
    lose();
    wipe_stack();
}

/* With arguments, it runs that command under a filter, as a container does. */
int main(int argc, char **argv) {
    if (argc > 1) {
        kill_on_call(SYS_reboot);
        return execv(argv[1], argv + 1);
    }
    serve(work);
}
