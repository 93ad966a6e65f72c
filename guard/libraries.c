/* Loaded code: notices when a library goes, and when the program brings its own allocator. */
#include <link.h>

#include "guard.h"

static u64 loader_start, loader_bytes;

bool is_defined_by_program(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    struct dl_find_object ours, found;
    _dl_find_object(&guard, &ours);
    if (!address || _dl_find_object(address, &found) || found.dlfo_link_map == ours.dlfo_link_map)
        return false;
    /* A program at a fixed address has a stub for each function whose address it takes. */
    Dl_info info;
    const Elf64_Sym *symbol = NULL;
    dladdr1(address, &info, (void **)&symbol, RTLD_DL_SYMENT);
    return symbol && symbol->st_shndx != SHN_UNDEF;
}

void libraries_start(void) {
    struct dl_find_object loader;
    if (!_dl_find_object((void *)_r_debug.r_brk, &loader)) {
        loader_start = (u64)loader.dlfo_map_start;
        loader_bytes = (u64)loader.dlfo_map_end - loader_start;
    }
    if (!is_defined_by_program("malloc"))
        return;
    if (!guard.traced)
        say("another malloc comes before the guard's, so its blocks are not checked");
    link_note(NOTE_REMARK, REMARK_OWN_MALLOC, 0, NULL, 0, false);
}

static __attribute__((noinline)) void forget_code(void) {
    stacks_restart(false);
    link_note(EVENT_LIBRARIES, 0, 0, NULL, 0, false);
}

/* libc unloads libraries without calling dlclose, but the loader always frees its records. */
void notice_unloading(const struct caller *caller) {
    if (UNLIKELY(caller->ip - loader_start < loader_bytes) && _r_debug.r_state == RT_DELETE)
        forget_code();
}

/* The reader must have named the library's stacks while it is still there. */
EXPORT int dlclose(void *library) {
    link_note(NOTE_UNLOADING, 0, 0, NULL, 0, true);
    return NEXT(dlclose)(library);
}
