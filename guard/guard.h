/* What the guard's files share. */
#ifndef MEMTRACE_GUARD_H
#define MEMTRACE_GUARD_H

#include <dlfcn.h>

#include "heap.h"
#include "recorder/writer.h"

#define EXPORT __attribute__((visibility("default")))
/* A pointer that is left in a register could hide a leak. */
#define COUNT(array) (sizeof array / sizeof *array)
#define ENTRY_POINT EXPORT __attribute__((zero_call_used_regs("all-gpr")))
/* Inlined across files at link time. */
#define FAST inline __attribute__((always_inline))
#define PRINTF __attribute__((format(printf, 1, 2)))

/* The definition that one of the guard's wrappers hides. */
#define NEXT(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *next;                                                             \
        next ? next : (next = (__typeof__(name) *)dlsym(RTLD_NEXT, #name));                        \
    })

/* The call into the guard: where the stack starts. Valid only in the exported function itself. */
struct caller {
    u64 bp, ip;
};
#define CALLER ((const struct caller *)__builtin_frame_address(0))

/* The function that was called, kept with each stack. capture/guard/protocol.py has the names. */
enum entry {
    ENTRY_NONE,
    ENTRY_MALLOC,
    ENTRY_CALLOC,
    ENTRY_REALLOC,
    ENTRY_REALLOCARRAY,
    ENTRY_MEMALIGN,
    ENTRY_POSIX_MEMALIGN,
    ENTRY_ALIGNED_ALLOC,
    ENTRY_VALLOC,
    ENTRY_PVALLOC,
    ENTRY_FREE,
    ENTRY_NEW,
    ENTRY_NEW_ARRAY,
    ENTRY_DELETE,
    ENTRY_DELETE_ARRAY,
};

/* Notes to the reader; the values that each carries are in capture/guard/protocol.py. */
enum {
    NOTE_FAULT = NOTE_OWN,
    NOTE_REMARK,
    NOTE_FORK,
    NOTE_EXEC,
    NOTE_EXEC_FAILED,
    NOTE_EXIT,
    NOTE_UNLOADING
};
enum remark { REMARK_OWN_MALLOC, REMARK_UNFENCED, REMARK_UNGUARDED_SHELL };

struct settings {
    u64 redzone_before, redzone_after, redzone_byte;
    u64 fill_freed, fill_freed_byte;
    u64 fence, fence_below, fence_every;
    u64 fill_new, fill_new_byte, fill_new_limit;
    u64 quarantine, max_allocation, heap_limit, halt, halt_at, depth;
    char log[PAGE];
};

enum fault_kind {
    FAULT_OVERFLOW,
    FAULT_UNDERFLOW,
    FAULT_USE_AFTER_FREE,
    FAULT_DOUBLE_FREE,
    FAULT_INVALID_FREE,
    FAULT_MISMATCHED_FREE,
    FAULT_LARGE_ALLOCATION,
    FAULT_HEAP_LIMIT,
    FAULT_RECORDS,
};
enum access { ACCESS_NONE, ACCESS_READ, ACCESS_WRITE, ACCESS_CAUGHT = 4 /* at the instruction */ };

struct fault {
    u64 address, block, size, limit, time; /* `block` is 0 if there is none */
    u32 allocated, freed, detected;
    u32 thread, count;
    u8 kind, access, printed;
};

enum { MOST_FAULTS = 1024, MOST_RANGES = 1024 };

/* Memory of the guard's own. Blocks lie in those with `is_heap`. */
struct range {
    u64 start, end, next, is_heap;
};

/* Exported for the reader, which knows the fields down to `faults`. */
struct guard {
    u64 version;
    struct span *spans, *huge_spans;
    u64 *stack_words;
    u64 range_count, fault_count;
    struct settings settings;
    struct range ranges[MOST_RANGES];
    struct fault faults[MOST_FAULTS];

    bool traced; /* started by memtrace, which reports; otherwise the guard does */
    bool exact;  /* serial numbers and totals are needed now, not in batches */
    bool has_own_malloc, over_limit, fences_ran_out;
    u16 forks;
    u32 pid;
    u64 started, errors;
    struct span **directory[1 << 15]; /* by address: 4 GiB, then granules */
    _Alignas(128) long live;
    long padded, peak, padded_peak;
    _Alignas(128) u64 serials;
    _Alignas(128) u64 freed_clock; /* all that has been freed; a freed block's age is in bytes */
    struct shard shards[RING_LANES];

    /* A forked child finds these pages zeroed. */
    _Alignas(PAGE) u32 ready;
    u32 starter, all_lanes_owner;
    struct writer writer;
};
extern struct guard guard;

struct thread {
    struct lane *lane; /* tried first */
    u32 id, serial;
    u64 stack_low, stack_high, stack_floor;
    u64 interrupted_lanes; /* held by calls that a signal handler has interrupted */
    bool holds_all_lanes;
    bool has_news; /* something is to be printed, or to halt for, once no lane is held */
    bool must_halt;
    u64 halt_serial;
};
extern __thread struct thread thread;

/* One call into the guard, during which it holds a lane and that lane's shard. */
struct call {
    struct lane *lane;
    struct shard *shard;
    u32 stack, number; /* the caller's stack: its id, and its number for events */
};

/* calls.c */
void call_begin(struct call *call, const struct caller *caller, enum entry entry);
void call_end(struct call *call);
bool call_is_possible(void);
void claim_all_lanes(void);
void release_all_lanes(void);

/* stack.c */
void stacks_start(void);
void stacks_restart(bool new_reader);
void stack_capture(struct call *call, u64 ip, u64 sp, u64 bp, enum entry entry);
u32 stack_number(struct call *call, u32 id);
u32 stack_frames(u32 id, const u64 **frames, enum entry *entry);

/* spans.c */
void *map_memory(u64 bytes, int flags);
void *map_private(u64 bytes);
void add_range(u64 start, u64 end);
struct span *span_create(u32 class);
struct span *span_create_huge(u64 bytes, u64 lead, u64 alignment, bool fenced);
void span_destroy_huge(struct span *span);
struct span *span_at(u64 address);
bool block_in(struct span *span, u64 index, struct block *block);
bool block_at(u64 address, struct block *block);
void block_prefetch(u64 address);
void block_place(struct block *block, u64 start, u64 size);
u64 for_each_block(bool inherited_too, void (*visit)(struct block *, void *), void *context);

/* quarantine.c */
void quarantine(struct call *call, const struct block *block, u64 weight);
bool has_served_its_time(const struct shard *shard, const struct record *record);
bool begin_sweep(struct call *call, u32 class);
bool unmap_oldest_huge(struct call *call);

/* slots.c */
bool slot_take(struct call *call, u64 size, u64 alignment, bool growing, struct block *block);
void slot_retire(struct call *call, struct block *block);

/* blocks.c */
void *allocate_block(const struct caller *caller, enum entry entry, u64 size, u64 alignment);
void release(const struct caller *caller, enum entry entry, void *pointer);
void *resize_block(const struct caller *caller, enum entry entry, void *pointer, u64 size);

/* malloc.c */
bool passes_on(void);
u64 usable_alignment(u64 wanted);

/* Clears the vector registers, and the dead frames of a call that has just returned. A later frame
 * with unset bytes would bring the copies of the pointer in them back to life, where they hide a
 * leak. */
HOT void *without_traces(void *pointer, const int bytes) {
    __asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                     "pxor %%xmm\\n, %%xmm\\n\n"
                     ".endr\n"
                     ".set depth, 0\n"
                     ".rept %c1 / 16\n"
                     ".set depth, depth + 16\n"
                     "movups %%xmm0, -depth(%%rsp)\n"
                     ".endr"
                     : "+r"(pointer)
                     : "i"(bytes)
                     : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
                       "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory");
    return pointer;
}

#define allocate(...) without_traces(allocate_block(__VA_ARGS__), 384)
#define resize(...) without_traces(resize_block(__VA_ARGS__), 448)

/* fill.c */
void fill_new(struct call *call, const struct block *block, u64 from);

/* totals.c */
u64 count_allocation(struct call *call, const struct block *block);
void count_free(struct call *call, const struct block *block);
struct calls {
    u64 allocations, frees;
} count_calls(void);
void settle_totals(void);

/* damage.c */
bool block_is_intact(const struct block *block, enum block_state state);
void report_damage(struct call *call, u64 slot);
u64 check_heap(struct call *call, u32 only_thread, bool inherited_too);

/* fence.c */
void fence_start(void);
bool fence_is_due(struct shard *shard);
void fence_close(const struct span *span, u64 start, u64 end);
bool fence_open(const struct span *span, u64 start, u64 end);
void fence_count(const struct span *span, long change);
bool fence_explains(u64 address, bool write, u64 ip, u64 sp, u64 bp);

/* signals.c */
void signals_start(void);
void halt(void);

/* faults.c */
void report(struct call *call, struct fault fault, const struct block *block);
void report_at(struct call *call, enum fault_kind kind, u64 address);
void report_limit(struct call *call, enum fault_kind kind, u64 size, u64 limit);
void tell_news(void);

/* output.c, symbols.c, summary.c */
extern void (*log_callback)(const char *line, void *context);
extern void *log_context;
PRINTF void say(const char *format, ...);
void say_stack(const char *title, u32 id);
long open_log(void);
void keep_stderr_for_exit(void);
void name_code(u64 address, char *text, u64 room);
void free_runtime_blocks(void);
void say_summary(void);

/* settings.c */
const char *environment_value(char *const *environment, const char *name);
void settings_read(const char *text);

/* descriptors.c */
void descriptors_start(void);
void descriptors_note_stream(const struct caller *caller, void *stream);

/* link.c */
void link_open(const char *text, u32 parent);
void link_note(u8 kind, u64 first, u64 second, const void *payload, u64 bytes, bool wait);
bool link_has_stops(void);
void link_hold_for_debugger(void);

/* process.c, exec.c, libraries.c */
void start_if_needed(void);
void check_before_leaving(const struct caller *caller, bool inherited_too);
extern void *loan;
extern bool lending;
void exec_start(char *const *environment);
void libraries_start(void);
void notice_unloading(const struct caller *caller);

/* rivals.c */
void rivals_start(void);
void redirect_symbols(const char *landmark, void *(*replacement)(const char *name));
bool must_stand_aside(void);
bool has_private_operators(u64 address);
bool is_defined_by_program(const char *name);

#endif
