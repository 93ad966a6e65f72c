/* A static, position-independent program with a thread. */
// modes: probes
// flags: -static-pie -pthread
// expect: leak count=1 bytes=24 allocated=@a
#include <pthread.h>
#include <stdlib.h>

void *volatile sink;
static _Thread_local void *volatile cache;

static void *work(void *unused) {
    free(sink = malloc(100));
    return NULL;
}

int main(void) {
    pthread_t thread;
    cache = malloc(80);
    pthread_create(&thread, NULL, work, NULL);
    pthread_join(thread, NULL);
    sink = malloc(24); // @a
    sink = NULL;
    return 0;
}
