/* Follows exec: puts the guard back into an environment that has lost it, and tells the reader
 * which program to expect, so that one that never reports is not taken for clean.
 * These functions also run in children of vfork, so they use only the stack. */
#include <link.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "guard.h"

#define PRELOAD "LD_PRELOAD"

enum { ADDED_ENTRIES = 4 };

static char link_entry[PAGE], settings_entry[2 * PAGE];
static const char *library_path;

void exec_start(char *const *environment) {
    const char *settings = environment_value(environment, "MEMTRACE_GUARD") ?: "";
    const char *link = environment_value(environment, "MEMTRACE_LINK");
    strncat(strcpy(link_entry, "MEMTRACE_LINK="), link, sizeof link_entry - 16);
    strncat(strcpy(settings_entry, "MEMTRACE_GUARD="), settings, sizeof settings_entry - 16);
    struct dl_find_object self;
    _dl_find_object(&guard, &self);
    library_path = self.dlfo_link_map->l_name;
}

static bool preloads_guard(char *const *environment) {
    return strstr(environment_value(environment, PRELOAD) ?: "", library_path);
}

static u64 length_of(char *const *list) {
    u64 count = 0;
    while (list && list[count])
        count++;
    return count;
}

static u64 preload_bytes(char *const *environment) {
    return sizeof PRELOAD "=:" + strlen(library_path ?: "") +
           strlen(environment_value(environment, PRELOAD) ?: "");
}

static char *const *restore(char *const *environment, char **copy, char *preload) {
    if (!guard.traced)
        return environment;
    bool preloads = preloads_guard(environment);
    u64 count = 0;
    for (char *const *entry = environment; entry && *entry; entry++)
        if (preloads || strncmp(*entry, PRELOAD "=", sizeof PRELOAD))
            copy[count++] = *entry;
    if (!preloads) {
        const char *others = environment_value(environment, PRELOAD);
        char *end = stpcpy(stpcpy(preload, PRELOAD "="), library_path);
        if (others)
            strcpy(stpcpy(end, ":"), others);
        copy[count++] = preload;
    }
    if (!environment_value(environment, "MEMTRACE_LINK"))
        copy[count++] = link_entry;
    if (!environment_value(environment, "MEMTRACE_GUARD"))
        copy[count++] = settings_entry;
    copy[count] = NULL;
    return copy;
}

#define WITH_GUARD(environment)                                                                    \
    restore(environment, __builtin_alloca((length_of(environment) + ADDED_ENTRIES) * 8),           \
            __builtin_alloca(preload_bytes(environment)))

static void expect(long pid, u64 since, const char *path, bool wait) {
    link_note(NOTE_EXEC, pid, since, path, strnlen(path, PAGE), wait);
}

static void before_exec(const char *path) {
    bool owns_heap = call_is_possible();
    /* Shells and execvp's callers try each folder of PATH in turn. */
    if (*path == '/' && system_call(__NR_access, (long)path, F_OK, 0, 0))
        owns_heap = false;
    if (owns_heap)
        check_before_leaving(NULL, false);
    expect(system_call(__NR_getpid, 0, 0, 0, 0), monotonic_ns(), path,
           owns_heap && !link_has_stops());
}

static int exec_failed(int result) {
    link_note(NOTE_EXEC_FAILED, system_call(__NR_getpid, 0, 0, 0, 0), 0, NULL, 0, false);
    return result;
}

EXPORT int execve(const char *path, char *const arguments[], char *const environment[]) {
    before_exec(path);
    char *const *guarded = WITH_GUARD(environment);
    return exec_failed(NEXT(execve)(path, arguments, guarded));
}

EXPORT int execvpe(const char *file, char *const arguments[], char *const environment[]) {
    before_exec(file);
    char *const *guarded = WITH_GUARD(environment);
    return exec_failed(NEXT(execvpe)(file, arguments, guarded));
}

EXPORT int execveat(int folder, const char *path, char *const arguments[],
                    char *const environment[], int flags) {
    before_exec(path);
    char *const *guarded = WITH_GUARD(environment);
    return exec_failed(NEXT(execveat)(folder, path, arguments, guarded, flags));
}

EXPORT int fexecve(int file, char *const arguments[], char *const environment[]) {
    before_exec(arguments[0] ?: "");
    char *const *guarded = WITH_GUARD(environment);
    return exec_failed(NEXT(fexecve)(file, arguments, guarded));
}

EXPORT int execv(const char *path, char *const arguments[]) {
    return execve(path, arguments, environ);
}

EXPORT int execvp(const char *file, char *const arguments[]) {
    return execvpe(file, arguments, environ);
}

static int exec_list(__typeof__(execve) *exec, const char *path, const char *first, va_list rest,
                     bool has_environment) {
    va_list counting;
    va_copy(counting, rest);
    u64 count = 1;
    for (const char *argument = first; argument; argument = va_arg(counting, char *))
        count++;
    va_end(counting);
    char *arguments[count];
    for (u64 index = 0; index < count; index++)
        arguments[index] = index ? va_arg(rest, char *) : (char *)first;
    return exec(path, arguments, has_environment ? va_arg(rest, char **) : environ);
}

#define LIST_FORM(name, exec, has_environment)                                                     \
    EXPORT int name(const char *path, const char *first, ...) {                                    \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        int result = exec_list(exec, path, first, rest, has_environment);                          \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }

LIST_FORM(execl, execve, false)
LIST_FORM(execle, execve, true)
LIST_FORM(execlp, execvpe, false)

#define SPAWN_FORM(name)                                                                           \
    EXPORT int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,       \
                    const posix_spawnattr_t *attributes, char *const arguments[],                  \
                    char *const environment[]) {                                                   \
        pid_t child;                                                                               \
        u64 since = monotonic_ns();                                                                \
        start_if_needed();                                                                         \
        char *const *guarded = WITH_GUARD(environment);                                            \
        pid = pid ?: &child;                                                                       \
        int error = NEXT(name)(pid, path, actions, attributes, arguments, guarded);                \
        if (!error)                                                                                \
            expect(*pid, since, path, false);                                                      \
        return error;                                                                              \
    }

SPAWN_FORM(posix_spawn)
SPAWN_FORM(posix_spawnp)

/* These start a shell from inside libc, with the environment as it is. */
static void before_shell(void) {
    if (guard.traced && !(preloads_guard(environ) && environment_value(environ, "MEMTRACE_LINK")))
        link_note(NOTE_REMARK, REMARK_UNGUARDED_SHELL, 0, NULL, 0, false);
}

EXPORT int system(const char *command) {
    before_shell();
    return NEXT(system)(command);
}

EXPORT FILE *popen(const char *command, const char *mode) {
    before_shell();
    FILE *stream = NEXT(popen)(command, mode);
    descriptors_note_stream(CALLER, stream);
    return stream;
}
