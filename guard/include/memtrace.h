/* Checks of the heap from inside a C or C++ program.
 *
 *     cc $(memtrace guard --cflags) program.c $(memtrace guard --libs)
 *
 * Unless MEMTRACE_ENABLED is defined, as --cflags does, every call compiles to nothing: it needs no
 * library, evaluates no argument, and gives 0. */
#ifndef MEMTRACE_H
#define MEMTRACE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Marks the start of a leak section. */
typedef unsigned long long memtrace_section;

/* Receives each line that the guard would print, without a newline. It may allocate. */
typedef void (*memtrace_log_function)(const char *line, void *context);

enum {
    MEMTRACE_THIS_THREAD = 1, /* only blocks that the calling thread allocated */
    MEMTRACE_HEX = 2          /* show first bytes in hex even if they are text */
};

enum memtrace_figure {
    MEMTRACE_LIVE_BYTES,
    MEMTRACE_PEAK_BYTES,
    MEMTRACE_ALLOCATIONS,
    MEMTRACE_TOP_THREAD,
    MEMTRACE_TOP_THREAD_BYTES
};

size_t memtrace_guard_check_heap(const char *file, int line, const char *message, int flags);
size_t memtrace_guard_check_pointer(const char *file, int line, const void *pointer);
memtrace_section memtrace_guard_begin_section(void);
size_t memtrace_guard_list_leaks(const char *file, int line, memtrace_section section, int flags);
void memtrace_guard_halt_at(unsigned long long serial);
void memtrace_guard_set_heap_limit(size_t bytes);
void memtrace_guard_set_log(memtrace_log_function function, void *context);
size_t memtrace_guard_figure(enum memtrace_figure figure);

#ifdef __cplusplus
}
#endif

#ifdef MEMTRACE_ENABLED
#define MEMTRACE_VALUE_(call) (call)
#define MEMTRACE_ACTION_(call) (call)
#else
/* The dead call keeps arguments checked and used; the braces let the value go unused. */
#define MEMTRACE_VALUE_(call) (__extension__({ 0 ? (call) : 0; }))
#define MEMTRACE_ACTION_(call) (0 ? (call) : (void)0)
#endif

/* Check every block now, and print the file and line. They give the number of damaged blocks. */
#define memtrace_check_heap() MEMTRACE_VALUE_(memtrace_guard_check_heap(__FILE__, __LINE__, "", 0))
#define memtrace_check_heap_message(message)                                                       \
    MEMTRACE_VALUE_(memtrace_guard_check_heap(__FILE__, __LINE__, message, 0))
#define memtrace_check_thread()                                                                    \
    MEMTRACE_VALUE_(memtrace_guard_check_heap(__FILE__, __LINE__, "", MEMTRACE_THIS_THREAD))

/* Gives 0 if the pointer is into a live, undamaged block. Otherwise it prints why and gives 1. */
#define memtrace_check_pointer(pointer)                                                            \
    MEMTRACE_VALUE_(memtrace_guard_check_pointer(__FILE__, __LINE__, pointer))

/* List, and count, the blocks that were allocated since a section began and are still live. */
#define memtrace_begin_section() MEMTRACE_VALUE_(memtrace_guard_begin_section())
#define memtrace_list_leaks(section, flags)                                                        \
    MEMTRACE_VALUE_(memtrace_guard_list_leaks(__FILE__, __LINE__, section, flags))

/* Raise SIGTRAP in the allocation that has this serial number in the process. */
#define memtrace_halt_at(serial) MEMTRACE_ACTION_(memtrace_guard_halt_at(serial))

/* It is an error for live bytes to pass the limit. 0 means none. */
#define memtrace_set_heap_limit(bytes) MEMTRACE_ACTION_(memtrace_guard_set_heap_limit(bytes))

/* A null function restores the usual output. */
#define memtrace_set_log(function, context)                                                        \
    MEMTRACE_ACTION_(memtrace_guard_set_log(function, context))

#define memtrace_live_bytes() MEMTRACE_VALUE_(memtrace_guard_figure(MEMTRACE_LIVE_BYTES))
#define memtrace_peak_bytes() MEMTRACE_VALUE_(memtrace_guard_figure(MEMTRACE_PEAK_BYTES))
#define memtrace_allocations() MEMTRACE_VALUE_(memtrace_guard_figure(MEMTRACE_ALLOCATIONS))

/* The id, as from gettid, of the thread whose live blocks hold most bytes, and those bytes. */
#define memtrace_top_thread() MEMTRACE_VALUE_(memtrace_guard_figure(MEMTRACE_TOP_THREAD))
#define memtrace_top_thread_bytes()                                                                \
    MEMTRACE_VALUE_(memtrace_guard_figure(MEMTRACE_TOP_THREAD_BYTES))

#endif
