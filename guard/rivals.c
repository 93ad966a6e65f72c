/* Other allocators in the process. A block must never pass from one allocator to another. */
#include <link.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "guard.h"

static const char *const allocators[] = {"libjemalloc", "libtcmalloc", "libmimalloc", NULL};
static const char *const sanitizers[] = {"libasan", "libtsan", "liblsan", "libclang_rt.", NULL};
static const char *const own_interfaces[] = {"allocx",    "tc_malloc", "tc_free", "tc_new",
                                             "tc_delete", "mi_malloc", "mi_free", "mi_new",
                                             "mi_heap",   NULL};

#define OURS(name) {#name, name}
static const struct {
    const char *name;
    void *ours;
} replaced_in_libc[] = {
    OURS(malloc),       OURS(calloc),   OURS(realloc),           OURS(free),
    OURS(reallocarray), OURS(memalign), OURS(posix_memalign),    OURS(aligned_alloc),
    OURS(valloc),       OURS(pvalloc),  OURS(malloc_usable_size)};

static u64 dynamic_entry(const struct link_map *module, long tag) {
    for (const Elf64_Dyn *entry = module->l_ld; entry && entry->d_tag; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* It calls no libc function, since a sanitizer that is starting cannot take that yet. */
static bool is_named_like(const struct link_map *module, const char *const *words) {
    for (; *words; words++) {
        for (const char *start = module->l_name; *start; start++) {
            u64 same = 0;
            while ((*words)[same] && (*words)[same] == start[same])
                same++;
            if (!(*words)[same])
                return true;
        }
    }
    return false;
}

static bool calls_own_interface(const struct link_map *module) {
    u64 names = dynamic_entry(module, DT_STRTAB), bytes = dynamic_entry(module, DT_STRSZ);
    bool is_relocated = names && names >= module->l_addr; /* the vdso's is not */
    if (!is_relocated || module->l_ld == _DYNAMIC || is_named_like(module, allocators))
        return false;
    for (const char *const *word = own_interfaces; *word; word++)
        if (memmem((const char *)names, bytes, *word, strlen(*word)))
            return true;
    return false;
}

/* The guard can take the place of jemalloc and its like, unless their own functions are called.
 * It cannot take a sanitizer's. */
bool must_stand_aside(void) {
    bool has_rival = false;
    for (const struct link_map *module = _r_debug.r_map; module; module = module->l_next) {
        if (is_named_like(module, sanitizers))
            return true;
        has_rival |= is_named_like(module, allocators);
    }
    for (const struct link_map *module = _r_debug.r_map; module; module = module->l_next)
        if (has_rival && calls_own_interface(module))
            return true;
    return false;
}

/* ASan would end a program in which another library comes before it. */
EXPORT const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

bool is_defined_by_program(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    struct dl_find_object found;
    if (!address || _dl_find_object(address, &found) || found.dlfo_link_map->l_ld == _DYNAMIC)
        return false;
    /* A program at a fixed address has a stub for each function whose address it takes. */
    Dl_info info;
    const Elf64_Sym *symbol = NULL;
    dladdr1(address, &info, (void **)&symbol, RTLD_DL_SYMENT);
    return symbol && symbol->st_shndx != SHN_UNDEF;
}

#define FOR_EACH_LOADED(segment, module)                                                           \
    const Elf64_Ehdr *header = (module).dlfo_map_start;                                            \
    const Elf64_Phdr *segments = (const Elf64_Phdr *)((const char *)header + header->e_phoff);     \
    for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++)    \
        if (segment->p_type == PT_LOAD)

/* A module with a copy of the C++ runtime has a new and delete of its own, which call malloc and
 * free. Even a stripped copy holds the message of the exception that its new throws. */
bool has_private_operators(u64 address) {
    static const char message[] = "std::bad_alloc";
    struct dl_find_object module;
    if (_dl_find_object((void *)address, &module) || memcmp(module.dlfo_map_start, ELFMAG, SELFMAG))
        return false;
    FOR_EACH_LOADED(segment, module) {
        const char *start = (const char *)module.dlfo_link_map->l_addr + segment->p_vaddr;
        if (segment->p_flags == PF_R && memmem(start, segment->p_filesz, message, sizeof message))
            return true;
    }
    return false;
}

static int protection_at(const struct dl_find_object *module, u64 address) {
    FOR_EACH_LOADED(segment, *module) {
        if (address - module->dlfo_link_map->l_addr - segment->p_vaddr < segment->p_memsz)
            return PROT_READ | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return PROT_READ;
}

/* RTLD_DEEPBIND, and dlsym on libc as in Python's ctypes, look past a preloaded library. glibc's
 * free would then be given the guard's blocks, so make the library's symbols lead to the guard. */
void redirect_symbols(const char *landmark, void *(*replacement)(const char *name)) {
    struct dl_find_object library;
    if (_dl_find_object(dlsym(RTLD_NEXT, landmark), &library))
        return;
    const struct link_map *module = library.dlfo_link_map;
    Elf64_Sym *symbols = (Elf64_Sym *)dynamic_entry(module, DT_SYMTAB);
    const char *names = (const char *)dynamic_entry(module, DT_STRTAB); /* follows the symbols */
    u64 start = (u64)symbols & -(u64)PAGE, bytes = (u64)names - start;
    int protection = protection_at(&library, (u64)symbols);
    if ((u64)names < start || system_call(__NR_mprotect, start, bytes, protection | PROT_WRITE, 0))
        return;
    for (Elf64_Sym *symbol = symbols; (const char *)(symbol + 1) <= names; symbol++) {
        void *ours = symbol->st_shndx ? replacement(names + symbol->st_name) : NULL;
        if (ours)
            symbol->st_value = (u64)ours - module->l_addr;
    }
    system_call(__NR_mprotect, start, bytes, protection, 0);
}

static void *replacement_in_libc(const char *name) {
    for (u64 index = 0; index < COUNT(replaced_in_libc); index++)
        if (*name == *replaced_in_libc[index].name && !strcmp(name, replaced_in_libc[index].name))
            return replaced_in_libc[index].ours;
    return NULL;
}

void rivals_start(void) {
    guard.has_own_malloc = is_defined_by_program("malloc");
    if (!passes_on() && !guard.has_own_malloc)
        return redirect_symbols("gnu_get_libc_version", replacement_in_libc);
    if (!guard.traced)
        say("the program uses an allocator of its own, whose blocks are not checked");
    link_note(NOTE_REMARK, REMARK_OWN_MALLOC, 0, NULL, 0, false);
}
