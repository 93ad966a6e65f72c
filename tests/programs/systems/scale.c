/* Grows one thing, keeps all of it reachable but for one block of 77 bytes, and exits.
 * usage: scale blocks|megabytes|threads|stacks|children COUNT */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

struct node {
    struct node *next;
};

static struct node *volatile list;
static pthread_barrier_t started;

static struct node *keep(size_t size) {
    struct node *node = memset(malloc(size), 1, size);
    node->next = list;
    return list = node;
}

static void *hold_a_block(void *unused) {
    void *volatile block = malloc(64);
    pthread_barrier_wait(&started);
    while (block)
        pause();
    return unused;
}

/* Each bit of `path` picks one of two calls, so each path is a stack of its own. */
static __attribute__((noinline)) long descend(long path, int depth) {
    if (!depth)
        return keep(32) != NULL;
    if (path & 1) {
        volatile long odd = descend(path >> 1, depth - 1);
        return odd + 1;
    }
    volatile int even = descend(path >> 1, depth - 1);
    return even - 1;
}

static __attribute__((noinline)) void lose_a_block(void) {
    void *volatile block = malloc(77);
    block = malloc(1);
    free(block);
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    long count = atol(argv[2]);
    pthread_barrier_init(&started, NULL, count + 1);
    lose_a_block();
    for (long index = 0; index < count; index++) {
        pthread_t thread;
        if (!strcmp(argv[1], "blocks"))
            keep(32);
        else if (!strcmp(argv[1], "megabytes"))
            keep(1000000);
        else if (!strcmp(argv[1], "stacks"))
            descend(index, 17);
        else if (!strcmp(argv[1], "threads"))
            pthread_create(&thread, NULL, hold_a_block, NULL);
        else if (fork() == 0)
            exit(keep(32) == NULL);
        else
            wait(NULL);
    }
    if (!strcmp(argv[1], "threads"))
        pthread_barrier_wait(&started);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("%ld.%09ld s at exit\n", now.tv_sec, now.tv_nsec);
    fflush(stdout); /* LeakSanitizer exits without doing so */
}
