/* Threads that are killed in the middle of realloc still hold what their blocks point to. */
// modes: probes guard fence
// flags: -pthread
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static atomic_int rounds;

static void *resize(void *unused) {
    void **table = malloc(64);
    for (int i = 0; i < 8; i++)
        table[i] = malloc(40);
    for (size_t size = 64;; size = size > 400000 ? 64 : size * 3, rounds++)
        table = realloc(table, size);
}

int main(void) {
    pthread_t thread;
    for (int i = 0; i < 4; i++)
        pthread_create(&thread, NULL, resize, NULL);
    while (rounds < 2000) {}
    return 0;
}
