/* usage: rivals SEED ROUNDS DEEDS
 * In each round, a new process's threads race to do deeds picked from the letters of DEEDS.
 * e: exec, x: exit, f: fork, s: spawn, l: load a library, c: churn, n: nothing.
 * Whatever wins, the only leaks are those of `leak`, and each prints a line. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 3, AT_ONCE = 3 };

struct plan {
    char deed;
    int delay;
};

static char *again[3];
static struct plan plans[THREADS];

static __attribute__((noinline)) void leak(void) {
    static void *volatile sink;
    sink = malloc(48);
    sink = NULL;
    if (sink || write(1, "leaked\n", 7) != 7)
        abort();
}

static __attribute__((noinline)) void churn(int depth) {
    void *volatile block = malloc(16);
    if (depth)
        churn(depth - 1);
    free(block);
}

static void *act(void *argument) {
    struct plan *plan = argument;
    pid_t child;
    for (int i = 0; i < plan->delay; i++)
        churn(i % 3);
    switch (plan->deed) {
    case 'e':
        execv(again[0], again);
        abort();
    case 'x':
        _exit(0);
    case 'f':
        if (fork() == 0) {
            leak();
            _exit(0);
        }
        break;
    case 's':
        posix_spawn(&child, again[0], NULL, NULL, again, environ);
        break;
    case 'l':
        dlclose(dlopen("libm.so.6", RTLD_NOW));
        break;
    case 'c':
        for (int i = 0; i < 300; i++)
            churn(i % 5);
    }
    return NULL;
}

static void play(void) {
    pthread_t thread;
    for (int i = 1; i < THREADS; i++)
        if (pthread_create(&thread, NULL, act, &plans[i]) == 0) /* it fails during an exec */
            pthread_detach(thread);
    pthread_exit(act(&plans[0]));
}

int main(int argc, char **argv) {
    if (argc == 2) {
        leak();
        return 0;
    }
    again[0] = argv[0], again[1] = "again";
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    srand(atoi(argv[1]));
    char go;
    if (write(1, "ready\n", 6) != 6 || read(0, &go, 1) < 0)
        abort();
    int status, failed = 0;
    for (int round = 0; round < atoi(argv[2]); round++) {
        for (int i = 0; i < THREADS; i++)
            plans[i] = (struct plan){argv[3][rand() % strlen(argv[3])], rand() % (1 << rand() % 8)};
        if (fork() == 0)
            play();
        if (round >= AT_ONCE && wait(&status) > 0)
            failed |= status;
    }
    while (wait(&status) > 0)
        failed |= status;
    return failed != 0;
}
