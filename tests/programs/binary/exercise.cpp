// Uses every way in and out of an allocator, from several threads, and loses blocks at one line.
// With an argument, it first waits for a line, and again before it ends.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <malloc.h>
#include <new>
#include <string>
#include <thread>

#ifdef JEMALLOC
#include <jemalloc/jemalloc.h>
#endif
#ifdef MIMALLOC
#include <mimalloc.h>
#endif
#ifdef TCMALLOC
extern "C" void *tc_malloc(size_t), *tc_new(size_t), *tc_malloc_skip_new_handler(size_t);
extern "C" void tc_free_sized(void *, size_t), tc_delete(void *), tc_cfree(void *);
#endif

struct alignas(256) Wide {
    char bytes[256];
};

template <class T> __attribute__((noipa)) static T *use(T *block) {
    return block;
}

static void standard() {
    void *block;
    free(use(realloc(use(calloc(3, 8)), 200000)));
    free(use(reallocarray(use(malloc(5)), 30, 30)));
    free(use(aligned_alloc(64, 128)));
    free(use(memalign(4096, 10)));
    free(use(valloc(10)));
    free(posix_memalign(&block, 64, 10) ? nullptr : use(block));
    free(use(strdup(use("text"))));
    free(use(strndup(use("text"), 2)));
    free(use(realpath("/", nullptr)));
    delete use(new int);
    delete use(new Wide);
    delete use(new (std::nothrow) Wide);
    delete[] use(new Wide[3]);
    delete[] use(new std::string[3]);
    delete[] use(new (std::nothrow) char[300000]);
#ifndef MIMALLOC // Debian's build aborts
    try {
        use(new char[1ul << 60]);
    } catch (const std::bad_alloc &) {
    }
#endif
}

static void particular() {
#ifdef JEMALLOC
    dallocx(rallocx(mallocx(10, MALLOCX_ZERO), 5000, 0), 0);
    sdallocx(mallocx(64, 0), 64, 0);
    free(mallocx(64, MALLOCX_ALIGN(64)));
#endif
#ifdef MIMALLOC
    mi_heap_t *heap = mi_heap_new();
    mi_free(mi_heap_strdup(heap, "text"));
    mi_free(mi_heap_recalloc(heap, mi_heap_zalloc(heap, 8), 100, 8));
    mi_free(mi_strndup("text", 3));
    mi_free_size(mi_malloc_small(16), 16);
    mi_free_aligned(mi_realloc_aligned(mi_zalloc_aligned(10, 512), 9000, 512), 512);
    mi_free(mi_new_reallocn(mi_new_n(4, 4), 400, 4));
    mi_heap_delete(heap);
#endif
#ifdef TCMALLOC
    tc_free_sized(tc_malloc(32), 32);
    tc_delete(tc_new(32));
    tc_cfree(tc_malloc_skip_new_handler(32));
#endif
}

static void work() {
    for (int round = 0; round < 5; round++) {
        standard();
        particular();
    }
}

static void wait_after(const char *line) {
    puts(line);
    fflush(stdout);
    getchar();
}

int main(int count, char **) {
    if (count > 1)
        wait_after("ready");
    std::thread first(work), second(work);
    work();
    first.join();
    second.join();
    for (int i = 0; i < 1000; i++)
        use(new char[48]()); // lost
    if (count > 1)
        wait_after("done");
}
