/* A thread other than the main one replaces the process. */
// modes: probes guard fence
// flags: -pthread
// expect: leak count=1 bytes=48 allocated=@a
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

void *volatile sink;

static void *replace(void *program) {
    execl(program, program, "again", (char *)NULL);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc == 1 && pthread_create(&thread, NULL, replace, argv[0]) == 0)
        for (;;)
            free(sink = malloc(16));
    sink = malloc(48); // @a
    sink = NULL;
    return 0;
}
