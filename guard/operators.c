/* C++'s operators new and delete, under their mangled names. */
#include <link.h>
#include <string.h>

#include "guard.h"

#define NEW_HANDLER_SYMBOL "_ZSt15get_new_handlerv"

static const char *const replaceable[] = {
    "malloc",
    "_Znwm",
    "_Znam",
    "_ZdlPv",
    "_ZdaPv",
    "_ZdlPvm",
    "_ZdaPvm",
    "_ZnwmRKSt9nothrow_t",
    "_ZnamRKSt9nothrow_t",
    "_ZnwmSt11align_val_t",
    "_ZnamSt11align_val_t",
    "_ZdlPvSt11align_val_t",
    "_ZdaPvSt11align_val_t",
};

static enum { UNDECIDED, OURS, THEIRS } operators;

static bool in_same_module(void *function, const char *symbol) {
    struct dl_find_object first, second;
    return !_dl_find_object(function, &first) &&
           !_dl_find_object(dlsym(RTLD_NEXT, symbol), &second) &&
           first.dlfo_link_map == second.dlfo_link_map;
}

/* If the program or one of its libraries replaces any operator, the guard's stand aside, and it
 * sees only the calls of malloc and free beneath. Whole allocators, such as tcmalloc, give way. */
static __attribute__((noinline)) void decide(void) {
    bool replaced = passes_on();
    for (u64 index = 0; index < sizeof replaceable / sizeof *replaceable; index++)
        replaced |= is_defined_by_program(replaceable[index]);
    void *next = dlsym(RTLD_NEXT, "_Znwm");
    if (next)
        replaced |= !in_same_module(next, NEW_HANDLER_SYMBOL) && !in_same_module(next, "malloc");
    else
        dlerror();
    STORE(operators, replaced ? THEIRS : OURS);
}

HOT bool are_ours(void) {
    if (UNLIKELY(LOAD(operators) == UNDECIDED))
        decide();
    return operators == OURS;
}

/* Symbols of the runtime that now lead to the guard, with what they led to before. */
static struct {
    const char *name;
    void *function;
} originals[32];
static u64 original_count;

/* The runtime's forms call each other and free, so one that is reached directly looks mismatched.
 */
static void *take_over_operator(const char *name) {
    static const char prefixes[][5] = {"_Znw", "_Zna", "_Zdl", "_Zda"};
    for (u64 index = 0; index < COUNT(prefixes) && original_count < COUNT(originals); index++)
        if (!strncmp(name, prefixes[index], 4)) {
            originals[original_count].name = name;
            originals[original_count++].function = dlsym(RTLD_NEXT, name);
            return dlsym(RTLD_DEFAULT, name);
        }
    return NULL;
}

/* dlsym discards the message of dlerror, which the program's first `new` might be for. */
__attribute__((constructor)) static void decide_early(void) {
    extern void get_new_handler(void) __asm__(NEW_HANDLER_SYMBOL) __attribute__((weak));
    if (get_new_handler && are_ours())
        redirect_symbols(NEW_HANDLER_SYMBOL, take_over_operator);
}

/* A C program may have loaded the C++ runtime privately, with a plug-in. */
static void *runtime_function(const char *name, const struct caller *caller) {
    for (u64 index = 0; index < original_count; index++)
        if (!strcmp(name, originals[index].name))
            return originals[index].function;
    void *function = dlsym(RTLD_NEXT, name);
    struct dl_find_object plugin;
    if (function || _dl_find_object((void *)caller->ip, &plugin))
        return function;
    void *handle = dlopen(plugin.dlfo_link_map->l_name, RTLD_LAZY | RTLD_NOLOAD);
    function = dlsym(handle, name);
    NEXT(dlclose)(handle);
    return function;
}

typedef void *any_operator(u64, u64, u64);

/* The runtime's operator calls the new-handler and throws. A block that it gets after all comes
 * from malloc, and must not look mismatched when it is deleted. */
static void *retry(any_operator *original, enum family family, u64 size, u64 second, u64 third) {
    void *pointer = original(size, second, third);
    struct block block;
    if (operators == OURS && block_at((u64)pointer, &block)) {
        struct call call;
        call_begin(&call, NULL, ENTRY_NONE);
        block.record->family = family;
        block.record->seal = record_seal(block.record);
        call_end(&call);
    }
    return pointer;
}

#define ORIGINAL(name)                                                                             \
    ({                                                                                             \
        static any_operator *kept;                                                                 \
        operators == THEIRS &&kept ? kept : (kept = runtime_function(#name, CALLER));              \
    })

/* Arguments that a form does not have are whatever the registers hold, and are only passed on. */
#define NEW(name, kind, alignment)                                                                 \
    ENTRY_POINT void *name(u64 size, u64 second, u64 third) {                                      \
        void *block = are_ours() ? allocate(CALLER, ENTRY_##kind, size, alignment) : NULL;         \
        return block ?: retry(ORIGINAL(name), FAMILY_##kind, size, second, third);                 \
    }

#define DELETE(name, kind)                                                                         \
    ENTRY_POINT void name(void *pointer, u64 second, u64 third) {                                  \
        if (!are_ours())                                                                           \
            ORIGINAL(name)((u64)pointer, second, third);                                           \
        else if (pointer)                                                                          \
            release(CALLER, ENTRY_##kind, pointer);                                                \
    }

#define NEW_FORMS(stem, kind)                                                                      \
    NEW(stem, kind, ALIGNMENT)                                                                     \
    NEW(stem##RKSt9nothrow_t, kind, ALIGNMENT)                                                     \
    NEW(stem##St11align_val_t, kind, usable_alignment(second))                                     \
    NEW(stem##St11align_val_tRKSt9nothrow_t, kind, usable_alignment(second))

#define DELETE_FORMS(stem, kind)                                                                   \
    DELETE(stem, kind)                                                                             \
    DELETE(stem##m, kind)                                                                          \
    DELETE(stem##RKSt9nothrow_t, kind)                                                             \
    DELETE(stem##St11align_val_t, kind)                                                            \
    DELETE(stem##mSt11align_val_t, kind)                                                           \
    DELETE(stem##St11align_val_tRKSt9nothrow_t, kind)

NEW_FORMS(_Znwm, NEW)
NEW_FORMS(_Znam, NEW_ARRAY)
DELETE_FORMS(_ZdlPv, DELETE)
DELETE_FORMS(_ZdaPv, DELETE_ARRAY)
