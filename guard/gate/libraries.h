/* Finds the loaded libraries and their unwind tables through the loader's list for debuggers.
 * Every read is checked, since another thread may be changing that list. */
#ifndef MEMTRACE_GATE_LIBRARIES_H
#define MEMTRACE_GATE_LIBRARIES_H

#include <linux/elf.h>

#include "../recorder/memory.h"

/* The public parts of struct r_debug and struct link_map, which glibc and musl share. */
struct library {
    u64 bias;
    const char *path;
    u64 dynamic;
    const struct library *next;
};

struct loader {
    u64 version;
    const struct library *first;
    u64 breakpoint;
    enum { LOADER_CONSISTENT, LOADER_ADDING, LOADER_DELETING } state;
};

enum { MOST_LIBRARIES = 1 << 14, SEGMENT_EH_FRAME = 0x6474e550 };

static u64 word_at(struct walk_memory *memory, const void *place) {
    u64 word = 0;
    walk_read(memory, (u64)place, &word);
    return word;
}

/* The address of .eh_frame_hdr, if `header` is an ELF header and its module holds `address`. */
static u64 table_in_module(struct walk_memory *memory, u64 header, u64 address) {
    const Elf64_Ehdr *elf = (const Elf64_Ehdr *)header;
    if ((u32)word_at(memory, elf) != 0x464c457f)
        return 0;
    const Elf64_Phdr *segment = (const Elf64_Phdr *)(header + word_at(memory, &elf->e_phoff));
    u64 bias = 0, table = 0, loads = 0;
    bool holds = false;
    for (u16 left = word_at(memory, &elf->e_phnum); left; left--, segment++) {
        u32 type = word_at(memory, segment);
        u64 start = word_at(memory, &segment->p_vaddr);
        if (type == SEGMENT_EH_FRAME)
            table = start;
        if (type != PT_LOAD)
            continue;
        if (!loads++)
            bias = header - start;
        holds |= address - bias - start < word_at(memory, &segment->p_memsz);
    }
    return holds && table ? bias + table : 0;
}

/* A shared object's ELF header lies at its bias. */
static u64 nearest_library(struct walk_memory *memory, const struct loader *loader, u64 address) {
    const struct library *library = loader->first;
    u64 nearest = 0;
    for (int seen = 0; library && seen < MOST_LIBRARIES; seen++) {
        u64 bias = word_at(memory, &library->bias);
        if (bias <= address && bias > nearest)
            nearest = bias;
        library = (const struct library *)word_at(memory, &library->next);
    }
    return nearest;
}

#endif
