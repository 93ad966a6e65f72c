/* In each child, one thread exits while others start threads or processes. It ends once every
 * process has. usage: exit_while_forking CHILDREN */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *unused) {
    return unused;
}

static void *start_threads(void *unused) {
    for (pthread_t thread; !pthread_create(&thread, NULL, nothing, NULL);)
        pthread_join(thread, NULL);
    return unused;
}

static void *start_processes(void *unused) {
    while (fork() > 0)
        wait(NULL);
    _exit(0);
    return unused;
}

int main(int argc, char **argv) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (int round = argc > 1 ? atoi(argv[1]) : 1; round; round--) {
        if (fork() == 0) {
            pthread_t thread;
            for (int index = 0; index < 3; index++)
                pthread_create(&thread, NULL, round % 2 ? start_threads : start_processes, NULL);
            usleep(round * 37 % 500);
            _exit(0);
        }
        while (wait(NULL) > 0)
            ;
    }
    puts("done");
}
