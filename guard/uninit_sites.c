/* Gives a stack a key that is the same in every run and process, wherever its code is loaded. */
#include <link.h>
#include <string.h>

#include "uninit.h"

enum { CACHE_SLOTS = 1 << 16, HEAD_BYTES = 1024, MODULE_SHIFT = 40 };

static u64 cache[CACHE_SLOTS]; /* a stack's id, and its site's place in the log */

static u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ull;
    return hash ^ hash >> 29;
}

static struct log_entry *entry_at(u32 place) {
    return (struct log_entry *)&uninit.board->log[place % LOG_WORDS];
}

/* The slot that holds the key, or the free one for it. The log is full long before the index. */
static u32 *slot_for(u64 key) {
    for (u64 at = key;; at++) {
        u32 *slot = &uninit.board->index[at % INDEX_SLOTS], place = LOAD(*slot);
        if (!place || entry_at(place)->first == key || at - key == INDEX_SLOTS)
            return slot;
    }
}

/* Another thread or process may have entered the key meanwhile; then its entry counts. */
static u32 enter(u64 key, u32 place) {
    for (u32 *slot; place && !LOAD(*(slot = slot_for(key)));)
        REPLACE(*slot, 0, place);
    return LOAD(*slot_for(key));
}

/* The buffers for paths and frames are on the stack only while something new is logged. */
__attribute__((noinline)) u32 uninit_log_program(enum log_kind kind, u64 first) {
    char path[PAGE];
    long length = system_call(__NR_readlink, (long)"/proc/self/exe", (long)path, sizeof path, 0);
    return uninit_log(kind, guard.pid, first, path, length > 0 ? length : 0);
}

static __attribute__((noinline)) u32 log_relative_library(u64 key, const char *name) {
    char path[PAGE];
    long length = system_call(__NR_getcwd, (long)path, sizeof path, 0, 0);
    if (length <= 0 || length + strlen(name) >= sizeof path)
        length = 0;
    else
        path[length - 1] = '/';
    u64 bytes = strnlen(name, sizeof path - length);
    memcpy(path + length, name, bytes);
    return uninit_log(LOG_MODULE, guard.pid, key, path, length + bytes);
}

/* A file's first bytes hold its build id, which outlasts a temporary name. */
static u64 module_key(const struct dl_find_object *module) {
    static const char build_id_note[] = "\3\0\0\0GNU";
    const u64 *head = (const u64 *)((u64)module->dlfo_map_start & -(u64)PAGE);
    u64 key = LOG_MODULE;
    for (u32 index = 0; index < HEAD_BYTES / 8; index++)
        key = mix(key, head[index]);
    if (!memmem(head, HEAD_BYTES, build_id_note, sizeof build_id_note))
        for (const char *letter = module->dlfo_link_map->l_name; *letter; letter++)
            key = mix(key, *letter);
    return key;
}

static u32 module_place(const struct dl_find_object *module) {
    u64 key = module_key(module);
    const char *name = module->dlfo_link_map->l_name;
    return LOAD(*slot_for(key))
               ?: enter(key, !*name         ? uninit_log_program(LOG_MODULE, key)
                             : *name != '/' ? log_relative_library(key, name)
                                            : uninit_log(LOG_MODULE, guard.pid, key, name,
                                                         strnlen(name, PAGE)));
}

static struct choice look_up(u64 key) {
    const struct choice *choices = uninit.board->choices;
    for (u64 low = 0, high = uninit.board->choice_count % MOST_CHOICES; low < high;) {
        u64 middle = (low + high) / 2;
        if (choices[middle].key == key)
            return choices[middle];
        if (choices[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return uninit.board->otherwise;
}

static bool repeats(const u64 *frames, u32 index) {
    for (u32 inner = 0; inner < index; inner++)
        if (frames[inner] == frames[index])
            return true;
    return false;
}

/* A frame counts once, so that recursion makes few sites. Generated code has no lasting address,
 * and ends the stack. */
static __attribute__((noinline)) u32 site_place(u32 stack) {
    const u64 *frames;
    enum entry entry;
    u32 depth = stack_frames(stack, &frames, &entry), count = 0, module = 0;
    u64 words[sizeof(struct site) / 8 + depth], key = LOG_SITE + ((u64)entry << 8);
    struct site *site = (struct site *)words;
    struct link_map *previous = NULL;
    for (struct dl_find_object found;
         count < depth && !_dl_find_object((void *)(frames[count] - 1), &found); count++) {
        if (found.dlfo_link_map != previous && !(module = module_place(&found)))
            return 0;
        previous = found.dlfo_link_map;
        u64 address = frames[count] - 1 - previous->l_addr;
        site->frames[count] = (u64)module << MODULE_SHIFT | address % (1ull << MODULE_SHIFT);
        if (!repeats(frames, count))
            key = mix(mix(key, entry_at(module)->first), address);
    }
    struct choice choice = look_up(key);
    bool cut = count < depth || depth == guard.settings.depth;
    *site = (struct site){choice.start, choice.end, -1, 0, entry, cut};
    return LOAD(*slot_for(key))
               ?: enter(key, uninit_log(LOG_SITE, guard.pid, key, site, sizeof *site + count * 8));
}

/* Also notes the block's size. A site that the log has no room for is treated as unlisted. */
struct choice uninit_choice(u32 stack, u64 size) {
    u64 *cached = &cache[mix(0, stack) % CACHE_SLOTS], known = LOAD(*cached);
    if (UNLIKELY(!known || known >> 32 != stack))
        STORE(*cached, known = (u64)stack << 32 | site_place(stack));
    if (UNLIKELY(!(u32)known))
        return uninit.board->otherwise;
    struct site *site = (struct site *)entry_at(known)->payload;
    for (u64 old; size < (old = LOAD(site->smallest));)
        REPLACE(site->smallest, old, size);
    for (u64 old; size > (old = LOAD(site->largest));)
        REPLACE(site->largest, old, size);
    return (struct choice){0, site->start, site->end};
}

/* Other code may come to lie at the same addresses. */
void uninit_forget_code(void) {
    for (u32 index = 0; !uninit.skips_stacks && index < CACHE_SLOTS; index++)
        if (LOAD(cache[index]))
            STORE(cache[index], 0);
}
