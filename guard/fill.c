/* Writing and comparing fill bytes. */
#include <string.h>

#include "uninit.h"

/* Gives the bytes of a new or grown block their first value, from offset `from` on. It may write up
 * to the next multiple of 16: the redzone is painted afterwards. */
FAST void fill_new(struct call *call, const struct block *block, u64 from) {
    u64 to = round_up(block->end - block->start, ALIGNMENT);
    if (UNLIKELY(uninit.board))
        return uninit_fill(call->stack, *block, from, to);
    if (!guard.settings.fill_new || from >= to)
        return;
    /* Filling all of a large block would make memory resident that the program never uses. */
    if (to - from > guard.settings.fill_new_limit)
        to = from + guard.settings.fill_new_limit;
    paint(block->start + from, block->start + to, guard.settings.fill_new_byte);
}

__attribute__((noinline)) void paint_any(u64 from, u64 to, u8 byte) {
    memset((void *)from, byte, to - from);
}

/* The address of the first byte that differs, or `to`. */
__attribute__((noinline)) u64 first_other(u64 from, u64 to, u8 byte) {
    const u8 *bytes = (const u8 *)from;
    if (to - from > 64 && is_painted(from, from + 64, byte) &&
        !memcmp(bytes, bytes + 64, to - from - 64))
        return to;
    while (from < to && *(const u8 *)from == byte)
        from++;
    return from;
}
