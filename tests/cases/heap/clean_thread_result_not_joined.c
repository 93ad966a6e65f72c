/* A finished thread that has not been joined still holds its result. */
// modes: probes guard fence
// flags: -pthread
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static volatile pid_t worker;

static void *work(void *unused) {
    worker = syscall(186);
    return malloc(48);
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    while (!worker || kill(worker, 0) == 0) {}
    return 0;
}
