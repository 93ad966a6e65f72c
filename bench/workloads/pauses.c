/* Has THREADS threads, one of which watches the clock. For each line of input, prints the longest
 * time since the line before for which that thread did not run. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static _Atomic long longest;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void *watch(void *unused) {
    for (long before = now(), after;; before = after) {
        usleep(200);
        if ((after = now()) - before > longest)
            longest = after - before;
    }
    return unused;
}

static void *idle(void *unused) {
    for (;;) {
        void *volatile block = malloc(100);
        free(block);
        usleep(100000);
    }
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 2)
        return fputs("usage: pauses THREADS\n", stderr), 2;
    pthread_t thread;
    for (int i = 1; i < atoi(argv[1]); i++)
        pthread_create(&thread, NULL, i == 1 ? watch : idle, NULL);
    setlinebuf(stdout);
    for (puts("ready"); getchar() != EOF;)
        printf("%.2f ms\n", atomic_exchange(&longest, 0) / 1e6);
}
