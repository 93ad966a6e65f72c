/* A thread on a stack from malloc ends the process while main sleeps, holding a block. */
// modes: probes guard fence
// flags: -pthread
#include <pthread.h>
#include <stdlib.h>

static void *end_all(void *unused) {
    void *volatile held = malloc(48);
    exit(0);
}

int main(void) {
    void *volatile held = malloc(80);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, malloc(1 << 16), 1 << 16);
    pthread_t thread;
    pthread_create(&thread, &attributes, end_all, NULL);
    pthread_join(thread, NULL);
    return 1;
}
