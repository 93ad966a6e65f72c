/* In each child, one thread exits while others, which hold blocks, go from one ptrace stop to the
 * next. No block is ever lost. usage: exit_in_a_storm CHILDREN */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_barrier_t all_hold_blocks;

static void ignore(int number) {
    (void)number;
}

static void *storm(void *unused) {
    void *volatile on_the_stack = malloc(100);
    pthread_barrier_wait(&all_hold_blocks);
    while (on_the_stack)
        raise(SIGUSR1);
    return unused;
}

static void *leave(void *delay) {
    pthread_barrier_wait(&all_hold_blocks);
    usleep((size_t)delay);
    exit(0);
}

int main(int argc, char **argv) {
    signal(SIGUSR1, ignore);
    for (size_t round = argc > 1 ? atoi(argv[1]) : 1; round; round--) {
        if (fork() == 0) {
            pthread_t thread;
            pthread_barrier_init(&all_hold_blocks, NULL, 3);
            pthread_create(&thread, NULL, storm, NULL);
            pthread_create(&thread, NULL, leave, (void *)(round * 37 % 1000));
            storm(NULL);
        }
        wait(NULL);
    }
    puts("done");
}
