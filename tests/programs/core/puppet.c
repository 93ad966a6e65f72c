/* Does what each line of its input says, then prints "done". */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa)) static void

void *volatile sink, *volatile kept, *volatile earlier, *volatile *volatile old_owner;
static char *self;
static volatile long interrupted, timeouts;

APART leak(void) {
    for (int i = 0; i < 10; i++)
        sink = malloc(100);
    sink = NULL;
}

APART scrub(void) {
    volatile char frames[8192];
    for (size_t i = 0; i < sizeof frames; i++)
        frames[i] = 0;
}

APART keep(void) {
    kept = malloc(100000);
    old_owner[4] = malloc(64);
}

APART churn(long rounds) {
    for (long i = 0; i < rounds; i++) {
        void *volatile block = malloc(16 + i % 200);
        block = realloc(block, 300 + i % 3000);
        free(block);
    }
}

static void *churn_for_ever(void *unused) {
    for (;;)
        churn(1000);
    return unused;
}

static void *wait_in_epoll(void *timeout) {
    struct epoll_event event;
    for (int poller = epoll_create1(0);;)
        if (epoll_wait(poller, &event, 1, (long)timeout) < 0)
            interrupted++;
        else
            timeouts++;
}

APART hand_to_epoll(void) {
    int ends[2];
    struct epoll_event event = {EPOLLIN, {.ptr = malloc(80)}};
    if (pipe(ends) == 0)
        epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, ends[0], &event);
}

APART child(void (*work)(void)) {
    if (fork() == 0) {
        work();
        scrub();
        _exit(0);
    }
    wait(NULL);
}

APART exec_and_leak(void) {
    execl(self, self, "leak", (char *)NULL);
}

APART allocate_in_vfork_child(void) {
    if (vfork() == 0) {
        sink = malloc(48);
        _exit(0);
    }
    wait(NULL);
    free(sink);
}

APART free_twice(void) {
    sink = malloc(32);
    free(sink);
    free(sink);
}

APART free_inside(void) {
    kept = calloc(1, 64);
    sink = (char *)kept + 16;
    free(sink);
}

APART nothing(void) {}

static void *serve(void *unused) {
    char line[64];
    pthread_t thread;
    while (fgets(line, sizeof line, stdin)) {
#define IS(word) (strcmp(line, word "\n") == 0)
        sigset_t all;
        sigfillset(&all);
        if (IS("leak"))
            leak();
        else if (IS("keep"))
            keep();
        else if (IS("free earlier"))
            free(earlier);
        else if (IS("lose earlier"))
            earlier = NULL;
        else if (IS("free twice"))
            free_twice();
        else if (IS("free inside"))
            free_inside();
        else if (IS("free stack"))
            free(sink = line + 16);
        else if (IS("churn"))
            churn(250000);
        else if (IS("churn in a thread"))
            pthread_create(&thread, NULL, churn_for_ever, NULL);
        else if (IS("block signals"))
            sigprocmask(SIG_BLOCK, &all, NULL);
        else if (IS("epoll"))
            pthread_create(&thread, NULL, wait_in_epoll, (void *)-1);
        else if (IS("epoll with a timeout"))
            pthread_create(&thread, NULL, wait_in_epoll, (void *)200);
        else if (IS("hand to epoll"))
            hand_to_epoll();
        else if (IS("fork and leak"))
            child(leak);
        else if (IS("fork"))
            child(nothing);
        else if (IS("exec and leak"))
            child(exec_and_leak);
        else if (IS("vfork"))
            allocate_in_vfork_child();
        else if (IS("start a child") && fork() == 0)
            _exit(pause());
        else if (IS("grow"))
            memset(kept = malloc(1 << 28), 1, 1 << 28);
        else if (IS("crash"))
            raise(SIGKILL);
        else if (IS("end the main thread") && !pthread_create(&thread, NULL, serve, NULL))
            pthread_exit(NULL);
        scrub();
        printf("done interrupted=%ld timeouts=%ld\n", interrupted, timeouts);
    }
    exit(0);
    return unused;
}

int main(int argc, char **argv) {
    self = argv[0];
    if (argc > 1) {
        leak();
        return 0;
    }
    setlinebuf(stdout);
    earlier = malloc(200);
    old_owner = calloc(8, sizeof *old_owner);
    puts("ready");
    serve(NULL);
}
