/* For `memtrace uninit`: all processes of one run share a file, the board, in place of a ring. It
 * says which bytes of which sites get which fill, and takes a log of what the processes met.
 * memtrace/tracer/uninit/board.py is its other end. */
#ifndef MEMTRACE_GUARD_UNINIT_H
#define MEMTRACE_GUARD_UNINIT_H

#include "guard.h"

enum {
    FILL_PERIOD = 31, /* a prime, so that it lines up with no field and no array element */
    TILE_BYTES = 8192,
    MOST_CHOICES = 1 << 18,
    INDEX_SLOTS = 1 << 20,
    LOG_WORDS = 1 << 22,
};

/* The offsets in a site's blocks that get the fill. All others get zeros. */
struct choice {
    u64 key, start, end;
};

enum log_kind {
    LOG_START = 1,   /* `first` is the time, the payload the program's path */
    LOG_EXEC,        /* `first` is a time before the program in the payload starts */
    LOG_EXEC_FAILED, /* takes that back */
    LOG_REMARK,      /* `first` is a remark */
    LOG_EXIT,        /* the payload is a struct exit_totals */
    LOG_MODULE,      /* `first` is its key, the payload its path */
    LOG_SITE,        /* `first` is its key, the payload a struct site */
};

struct log_entry {
    u32 words; /* of the whole entry */
    u32 kind;  /* written last, so 0 if the writer was killed */
    u64 pid, first;
    u64 payload[];
};

struct exit_totals {
    u64 allocations, frees, live, peak, errors;
};

/* Each frame is the place of its module in the log, shifted left by 40, and an address in it. */
struct site {
    u64 start, end, smallest, largest;
    u32 entry, cut;
    u64 frames[];
};

/* Its size is fixed, so that the program's addresses are the same in every run. */
struct board {
    u64 log_used, fell_short; /* written by the guards */
    u64 by_site, choice_count;
    struct choice otherwise;
    u8 tile[TILE_BYTES]; /* the fill, repeated */
    struct choice choices[MOST_CHOICES];
    u32 index[INDEX_SLOTS]; /* places in the log, by the hash of a key */
    u64 log[LOG_WORDS];
};

extern struct uninit {
    struct board *board;
    bool skips_stacks;
} uninit;

/* uninit.c */
bool uninit_open(const char *link);
void uninit_note(u8 kind, u64 first, u64 second, const void *payload, u64 bytes);
void uninit_fill(u32 stack, struct block block, u64 from, u64 to);
u32 uninit_log(enum log_kind kind, u64 pid, u64 first, const void *payload, u64 bytes);

/* uninit_sites.c */
struct choice uninit_choice(u32 stack, u64 size);
void uninit_forget_code(void);
u32 uninit_log_program(enum log_kind kind, u64 first);

#endif
