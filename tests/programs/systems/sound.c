/* A program with no fault, so that any finding in it is false. It obeys lines on its input. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SLOTS = 64 };

static void *volatile held[2][SLOTS];
static char **arguments;

static void replace_blocks(void *volatile *slots, long count, long extra_bytes) {
    for (long index = 0; index < count; index++) {
        void *old = slots[index % SLOTS];
        size_t size = 16 + index % 200 + extra_bytes;
        slots[index % SLOTS] = index % 5 ? malloc(size) : realloc(old, 300);
        if (index % 5)
            free(old);
    }
}

static void *work(void *unused) {
    for (;;) {
        replace_blocks(held[1], SLOTS, 0);
        usleep(2000);
    }
    return unused;
}

static void *start_again(void *unused) {
    execv(arguments[0], arguments);
    return unused;
}

int main(int argc, char **argv) {
    arguments = argv;
    size_t ballast_bytes = argc > 1 ? (size_t)atoi(argv[1]) << 20 : 1;
    static void *volatile ballast;
    ballast = memset(malloc(ballast_bytes), 1, ballast_bytes);
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    setbuf(stdin, NULL); /* lines after "exec" are for the next program */
    setlinebuf(stdout);
    puts("ready");
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        long count, extra_bytes = 0;
        if (!strcmp(line, "exit\n"))
            break;
        if (!strcmp(line, "exec\n")) { /* from a thread, which takes over the pid */
            pthread_create(&thread, NULL, start_again, NULL);
            pthread_join(thread, NULL);
        }
        if (sscanf(line, "allocate %ld %ld", &count, &extra_bytes) > 0)
            replace_blocks(held[0], count, extra_bytes);
        if (!strcmp(line, "fork\n")) {
            if (fork() == 0) {
                replace_blocks(held[0], SLOTS, 0);
                _exit(0);
            }
            wait(NULL);
        }
        puts("done");
    }
    return ballast == NULL;
}
