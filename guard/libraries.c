/* Notices when a library goes, since other code may take its addresses. */
#include <link.h>

#include "guard.h"

static u64 loader_start, loader_bytes;

void libraries_start(void) {
    struct dl_find_object loader;
    if (!_dl_find_object((void *)_r_debug.r_brk, &loader)) {
        loader_start = (u64)loader.dlfo_map_start;
        loader_bytes = (u64)loader.dlfo_map_end - loader_start;
    }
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
