/* A pool carved out of one malloc block, and a region that the program maps itself. */
#include <stdlib.h>
#include <sys/mman.h>

#define FUNCTION __attribute__((noipa))

struct pool {
    char *memory;
    size_t used;
} pool;

FUNCTION void *pool_get(struct pool *from, size_t size) {
    from->used += size;
    return from->memory + from->used - size;
}

FUNCTION void pool_put(struct pool *to, void *block) {
    __asm__ volatile("" : : "r"(to), "r"(block));
}

FUNCTION static char *map(size_t size) {
    return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void *volatile kept[2];

FUNCTION static void work(void) {
    pool.memory = malloc(1 << 20);
    kept[0] = pool_get(&pool, 16);
    pool_get(&pool, 48); // lost block
    void *twice = pool_get(&pool, 32);
    pool_put(&pool, twice);
    pool_put(&pool, twice); // second put
    kept[1] = map(4096);
    map(3 * 4096); // lost region
    munmap(map(8192), 8192);
    char *trimmed = map(3 * 4096);
    munmap(trimmed + 4096, 4096);
    munmap(trimmed, 4096);
    munmap(trimmed + 8192, 4096);
}

int main(void) {
    work();
}
