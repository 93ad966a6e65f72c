/* The child of a threaded process frees what it inherited, and leaks a block of its own. */
// modes: probes guard fence
// flags: -pthread
// expect: leak count=1 bytes=48 allocated=@a
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void *volatile sink, *volatile inherited;

static void *hold(void *block) {
    for (;;)
        __asm__ volatile("" : "+r"(block));
}

int main(void) {
    pthread_t thread;
    inherited = malloc(80);
    pthread_create(&thread, NULL, hold, malloc(200));
    if (fork() == 0) {
        free(inherited);
        sink = malloc(48); // @a
        sink = NULL;
        exit(0);
    }
    wait(NULL);
    return 0;
}
