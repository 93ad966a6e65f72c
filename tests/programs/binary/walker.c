/* bpf/walk.h as a library, reading memory through a callback. */
struct walk_memory {
    int (*read)(unsigned long long address, unsigned long long *word);
};

static int walk_read(struct walk_memory *memory, unsigned long long address,
                     unsigned long long *word) {
    return memory->read(address, word);
}

#include "walk.h"

int take_step(struct walk_memory *memory, struct frame *frame, u32 rule) {
    return walk_step(memory, frame, rule);
}
