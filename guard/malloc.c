/* The C library's allocator functions, with glibc's handling of odd arguments. */
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>

#include "guard.h"

static enum { UNDECIDED, ALLOCATES, PASSES_ON } role;
static __typeof__(free) *next_free;

static __attribute__((noinline)) bool decide(void) {
    if (role == UNDECIDED && (role = must_stand_aside() ? PASSES_ON : ALLOCATES) == PASSES_ON)
        next_free = NEXT(free); /* later, dlsym might have an error message to free */
    return role == PASSES_ON;
}

/* Whether every call goes to the next allocator. */
FAST bool passes_on(void) {
    return role != ALLOCATES && decide();
}

#define PASS_ON(name, ...)                                                                         \
    if (UNLIKELY(passes_on()))                                                                     \
    return NEXT(name)(__VA_ARGS__)

HOT u64 product(size_t count, size_t size) {
    u64 bytes;
    return __builtin_mul_overflow(count, size, &bytes) ? -1ull : bytes;
}

u64 usable_alignment(u64 wanted) {
    return wanted <= ALIGNMENT ? ALIGNMENT
           : wanted >> 62      ? 1ull << 62
                               : 2ull << (63 - __builtin_clzll(wanted - 1));
}

ENTRY_POINT void *malloc(size_t size) {
    PASS_ON(malloc, size);
    return allocate(CALLER, ENTRY_MALLOC, size, ALIGNMENT);
}

ENTRY_POINT void *calloc(size_t count, size_t size) {
    PASS_ON(calloc, count, size);
    if (UNLIKELY(lending))
        return loan;
    return allocate(CALLER, ENTRY_CALLOC, product(count, size), ALIGNMENT);
}

ENTRY_POINT void free(void *pointer) {
    if (UNLIKELY(passes_on()))
        return next_free(pointer);
    if (!pointer)
        return;
    notice_unloading(CALLER);
    release(CALLER, ENTRY_FREE, pointer);
}

HOT void *reallocate(const struct caller *caller, enum entry entry, void *pointer, u64 size) {
    if (!pointer)
        return allocate(caller, entry, size, ALIGNMENT);
    if (size)
        return resize(caller, entry, pointer, size);
    release(caller, entry, pointer);
    return NULL;
}

ENTRY_POINT void *realloc(void *pointer, size_t size) {
    PASS_ON(realloc, pointer, size);
    return reallocate(CALLER, ENTRY_REALLOC, pointer, size);
}

ENTRY_POINT void *reallocarray(void *pointer, size_t count, size_t size) {
    if (UNLIKELY(guard.has_own_malloc)) /* glibc's calls the program's realloc */
        return NEXT(reallocarray)(pointer, count, size);
    PASS_ON(reallocarray, pointer, count, size);
    return reallocate(CALLER, ENTRY_REALLOCARRAY, pointer, product(count, size));
}

ENTRY_POINT void *memalign(size_t alignment, size_t size) {
    PASS_ON(memalign, alignment, size);
    return allocate(CALLER, ENTRY_MEMALIGN, size, usable_alignment(alignment));
}

ENTRY_POINT void *aligned_alloc(size_t alignment, size_t size) {
    PASS_ON(aligned_alloc, alignment, size);
    return allocate(CALLER, ENTRY_ALIGNED_ALLOC, size, usable_alignment(alignment));
}

ENTRY_POINT int posix_memalign(void **result, size_t alignment, size_t size) {
    PASS_ON(posix_memalign, result, alignment, size);
    if (alignment < sizeof(void *) || alignment & (alignment - 1))
        return EINVAL;
    void *block = allocate(CALLER, ENTRY_POSIX_MEMALIGN, size, usable_alignment(alignment));
    if (block)
        *result = block;
    return block ? 0 : ENOMEM;
}

ENTRY_POINT void *valloc(size_t size) {
    PASS_ON(valloc, size);
    return allocate(CALLER, ENTRY_VALLOC, size, PAGE);
}

ENTRY_POINT void *pvalloc(size_t size) {
    PASS_ON(pvalloc, size);
    return allocate(CALLER, ENTRY_PVALLOC, size < LARGEST_BLOCK ? round_up(size, PAGE) : size,
                    PAGE);
}

/* Exactly what was asked for: the next byte is a redzone. */
ENTRY_POINT size_t malloc_usable_size(void *pointer) {
    PASS_ON(malloc_usable_size, pointer);
    struct block block;
    bool live = block_at((u64)pointer, &block) && block.start == (u64)pointer &&
                block.record->state == BLOCK_LIVE;
    return live ? block.end - block.start : 0;
}

/* A program's own malloc that only counts or logs often passes the call on under these names. */
#define INNER_NAME(name)                                                                           \
    EXPORT __typeof__(name) __libc_##name __attribute__((alias(#name), copy(name)))
INNER_NAME(malloc);
INNER_NAME(calloc);
INNER_NAME(free);
INNER_NAME(realloc);
INNER_NAME(memalign);
INNER_NAME(valloc);
INNER_NAME(pvalloc);
