// Each line makes COUNT blocks of SIZE bytes through every function and frees them, and keeps as
// many; the line "few" keeps none. The functions call and tail-call each other in ways that differ
// between allocators.
#include "serve.h"
#include <malloc.h>
#include <stdlib.h>
#ifndef C_ONLY
#include <new>
#endif

enum { COUNT = 2000, SIZE = 256 };
void *kept[9 * COUNT], **next_kept = kept;
void *volatile nothing;
bool few;

static void *aligned() {
    void *block;
    return posix_memalign(&block, 128, SIZE) ? nullptr : block;
}

// Unoptimised, so that each has one call site.
#define SITE(name, allocate, release)                                                              \
    extern "C" [[gnu::noipa, gnu::optimize("O0")]] void name() {                                   \
        for (int made = 0; made < (few ? 50 : 2 * COUNT); made++) {                                \
            void *volatile block = allocate;                                                       \
            few || made % 2 ? release : void(*next_kept++ = block);                                \
        }                                                                                          \
    }

SITE(by_malloc, malloc(SIZE), free(block))
SITE(by_calloc, calloc(SIZE / 4, 4), free(block))
SITE(by_realloc, realloc(nothing, SIZE), free(block))
SITE(by_memalign, memalign(8, SIZE), free(block))
SITE(by_aligned_alloc, aligned_alloc(64, SIZE), free(block))
SITE(by_posix_memalign, aligned(), free(block))
#ifndef C_ONLY
SITE(by_new, operator new(SIZE), operator delete(block, SIZE))
SITE(by_new_array, operator new[](SIZE), operator delete[](block))
SITE(by_new_nothrow, operator new(SIZE, std::nothrow), operator delete(block))
#endif

int main() {
    serve([](const char *line) {
        few = *line == 'f';
        by_malloc(), by_calloc(), by_realloc();
        by_memalign(), by_aligned_alloc(), by_posix_memalign();
#ifndef C_ONLY
        by_new(), by_new_array(), by_new_nothrow();
#endif
    });
}
