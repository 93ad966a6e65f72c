/* Has many threads, and execs as soon as a tracer has seized the first of a few of them. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 2000, WATCH_EVERY = 500 };

static int statuses[THREADS / WATCH_EVERY];
static pthread_barrier_t started;

static void *idle(void *number) {
    if ((size_t)number % WATCH_EVERY == 0)
        statuses[(size_t)number / WATCH_EVERY] = open("/proc/thread-self/status", O_CLOEXEC);
    pthread_barrier_wait(&started);
    for (;;)
        pause();
    return NULL;
}

int main(int argc, char **argv) {
    pthread_barrier_init(&started, NULL, THREADS + 1);
    for (size_t number = 0; number < THREADS; number++) {
        pthread_t thread;
        pthread_create(&thread, NULL, idle, (void *)number);
    }
    pthread_barrier_wait(&started);
    puts("ready");
    fflush(stdout);
    for (size_t turn = 0; argc > 1; turn++) {
        char status[512] = "";
        if (pread(statuses[turn % (THREADS / WATCH_EVERY)], status, sizeof status - 1, 0) > 0 &&
            !strstr(status, "TracerPid:\t0"))
            execv(argv[1], argv + 1);
    }
}
