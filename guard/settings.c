/* Reads MEMTRACE_GUARD, such as "redzone-after=64,quarantine=32M,halt".
 * memtrace/capture/guard/settings.py has the same list. */
#include <string.h>

#include "guard.h"

#define SETTING(name, field, initial, most) {name, &guard.settings.field, initial, most}

static const struct setting {
    const char *name;
    u64 *value, initial, most;
} known[] = {
    SETTING("redzone-before", redzone_before, 16, 1 << 16),
    SETTING("redzone-after", redzone_after, 16, 1 << 16),
    SETTING("redzone-byte", redzone_byte, 0xfb, 255),
    SETTING("fill-new", fill_new, 1, 1),
    SETTING("fill-new-byte", fill_new_byte, 0xbe, 255),
    SETTING("fill-new-limit", fill_new_limit, 64 << 10, LARGEST_BLOCK),
    SETTING("fill-freed", fill_freed, 1, 1),
    SETTING("fill-freed-byte", fill_freed_byte, 0xdd, 255),
    SETTING("quarantine", quarantine, 8 << 20, 16ull << 30),
    SETTING("max-allocation", max_allocation, 0, LARGEST_BLOCK),
    SETTING("heap-limit", heap_limit, 0, LARGEST_BLOCK),
    SETTING("halt", halt, 0, 1),
    SETTING("halt-at", halt_at, 0, LARGEST_BLOCK),
    SETTING("depth", depth, 0, 256),
    SETTING("fence", fence, 0, 1),
    SETTING("fence-below", fence_below, 0, 1),
    SETTING("fence-every", fence_every, 0, 1 << 30),
};

enum { KNOWN = sizeof known / sizeof *known, WRONG_USE = 125 };

/* getenv is no use before libc has started, nor for the environment that is passed to exec. */
const char *environment_value(char *const *environment, const char *name) {
    u64 length = strlen(name);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, length) && (*environment)[length] == '=')
            return *environment + length + 1;
    return NULL;
}

#define REFUSE(...)                                                                                \
    (guard.settings.log[0] = 0, say("MEMTRACE_GUARD: " __VA_ARGS__),                               \
     system_call(__NR_exit_group, WRONG_USE, 0, 0, 0))

static bool parse_number(const char *text, u64 *value) {
    static const char *const switches[] = {"off", "on", "no", "yes", "false", "true"};
    for (int index = 0; index < 6; index++)
        if (!strcmp(text, switches[index]))
            return *value = index % 2, true;
    static const char digits[] = "0123456789abcdef", units[] = "kmg";
    u64 base = text[0] == '0' && (text[1] | 32) == 'x' ? 16 : 10;
    const char *start = text += base == 16 ? 2 : 0, *found;
    for (*value = 0;
         *text > ' ' && (found = memchr(digits, *text | 32, base)) && *value <= LARGEST_BLOCK;
         text++)
        *value = *value * base + (found - digits);
    if (text != start && *text && (found = memchr(units, *text | 32, 3)) && !text[1])
        return !__builtin_mul_overflow(*value, 1ull << 10 * (found - units + 1), value);
    return text != start && !*text;
}

/* The program may change its directory later. */
static void set_log(const char *path) {
    char *log = guard.settings.log;
    long length = *path && *path != '/' ? system_call(__NR_getcwd, (long)log, PAGE, 0, 0) : 0;
    if (length < 0 || length + strlen(path) >= PAGE)
        REFUSE("the path of the log is too long");
    if (length)
        log[length - 1] = '/';
    strcpy(log + length, path);
    long file = open_log();
    if (file >= 0)
        system_call(__NR_close, file, 0, 0, 0);
    else if (*path && !guard.traced)
        REFUSE("cannot write the log %s: %s", path, strerrordesc_np(-file));
}

static void apply(char *name) {
    char *text = strchrnul(name, '=');
    bool bare = !*text;
    *text = 0, text += !bare;
    if (!strcmp(name, "log"))
        return set_log(text);
    const struct setting *setting = known;
    while (setting < known + KNOWN && strcmp(setting->name, name))
        setting++;
    if (setting == known + KNOWN)
        REFUSE("there is no setting \"%s\"; `memtrace guard --help` lists them", name);
    else if (bare && setting->most == 1)
        *setting->value = 1;
    else if (!parse_number(text, setting->value) || *setting->value > setting->most)
        REFUSE("%s takes a number from 0 to %llu, not \"%s\"", name, setting->most, text);
}

/* A backslash takes the meaning from the next character. */
static const char *take_item(const char *text, char *item) {
    u64 length = 0, trimmed = 0;
    text += strspn(text, " \t\r\n");
    for (; *text && *text != ',' && length < PAGE - 1; text++) {
        bool escaped = *text == '\\' && text[1];
        item[length++] = *(text += escaped);
        if (escaped || !strchr(" \t\r\n", *text))
            trimmed = length;
    }
    item[trimmed] = 0;
    return text + (*text == ',');
}

void settings_read(const char *text) {
    struct settings *settings = &guard.settings;
    for (int index = 0; index < KNOWN; index++)
        *known[index].value = known[index].initial;
    settings->halt = !guard.traced;
    static char item[PAGE];
    while (text && *text) {
        text = take_item(text, item);
        if (*item)
            apply(item);
    }
    settings->redzone_before = round_up(settings->redzone_before ?: 1, ALIGNMENT);
    settings->redzone_after = round_up(settings->redzone_after ?: 1, ALIGNMENT);
    settings->fence |= settings->fence_below || settings->fence_every;
    guard.exact = settings->heap_limit || settings->halt_at;
}
