/* A correct program that is hard on an allocator: threads hand blocks of every size and alignment
 * to each other, a signal handler allocates, and children are forked meanwhile.
 * usage: stress SEED ROUNDS. It aborts if data goes wrong. */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, SHARED = 512 };
static _Atomic(unsigned char *) shared[SHARED];
static long rounds;

static void require(int condition) {
    if (!condition)
        abort();
}

static size_t random_size(unsigned *seed) {
    return 1 + rand_r(seed) % (rand_r(seed) % 500 ? 1 << rand_r(seed) % 13 : 3 << 20);
}

static unsigned char *marked(unsigned char *block, size_t size) {
    require(block && malloc_usable_size(block) == size);
    block[0] = block[size - 1] = size;
    return block;
}

static unsigned char *obtain(unsigned *seed) {
    size_t size = random_size(seed), alignment = 16 << rand_r(seed) % 14;
    int form = rand_r(seed) % 8;
    unsigned char *block = form > 1 ? malloc(size)
                           : form   ? calloc(1, size)
                                    : memalign(alignment, size);
    require((uintptr_t)block % (form ? 16 : alignment) == 0 && (form != 1 || !block[size / 2]));
    return marked(block, size);
}

static void *work(void *start) {
    unsigned seed = (uintptr_t)start;
    for (long i = 0; i < rounds; i++) {
        unsigned char *block = atomic_exchange(&shared[rand_r(&seed) % SHARED], obtain(&seed));
        size_t size = malloc_usable_size(block);
        require(!block || (block[0] == (unsigned char)size && block[size - 1] == block[0]));
        if (block && i % 4 == 0) {
            size_t other = i % 8 ? random_size(&seed) : size + 1;
            block = realloc(block, other);
            require(block[0] == (unsigned char)size &&
                    block[other < size ? 0 : size - 1] == block[0]);
            marked(block, other);
        }
        free(block);
    }
    return NULL;
}

static void on_timer(int number) {
    void *volatile block = malloc(number);
    free(block);
}

int main(int argc, char **argv) {
    rounds = atol(argv[2]);
    signal(SIGALRM, on_timer);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, (void *)(atol(argv[1]) * THREADS + i));
    for (int i = 0; i < 4; i++) {
        if (!(i % 2 ? fork() : vfork()))
            _exit(execlp("true", "true", NULL));
        int status;
        require(wait(&status) > 0 && status == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    for (int i = 0; i < SHARED; i++)
        free(shared[i]);
    puts("done");
}
