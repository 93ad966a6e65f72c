// A pool that gets its chunks from malloc, and throws when it is asked for too much.
#include "serve.h"
#include <cstdlib>

enum { SLOT = 32, SLOTS = 16 };
static char *volatile chunks[100];
static int used;

extern "C" [[gnu::noipa]] void *pool_get(size_t size) {
    if (size > SLOT)
        throw size;
    if (used % SLOTS == 0)
        chunks[used / SLOTS] = static_cast<char *>(malloc(SLOT * SLOTS));
    int slot = used++;
    return chunks[slot / SLOTS] + slot % SLOTS * SLOT;
}

extern "C" [[gnu::noipa]] void pool_put(void *block) {
    *static_cast<volatile long *>(block) = 0;
}

int main() {
    serve([](const char *) {
        for (int round = 0; round < 100; round++) {
            try {
                pool_get(1000);
                abort();
            } catch (size_t) {
                wipe_stack();
            }
            pool_put(pool_get(8));
        }
        pool_get(24);
        wipe_stack();
    });
}
