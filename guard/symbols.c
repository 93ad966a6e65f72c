/* Names an address for the guard's own messages. dladdr takes the loader's lock and knows only
 * exported functions, so this reads the symbol tables from the file. */
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "guard.h"

struct file {
    const char *bytes;
    u64 size;
};

static const void *part(struct file file, u64 offset, u64 size) {
    return offset <= file.size && size <= file.size - offset ? file.bytes + offset : NULL;
}

static const char *function_at(struct file file, u64 offset) {
    const Elf64_Ehdr *header = part(file, 0, sizeof *header);
    const Elf64_Shdr *sections =
        header ? part(file, header->e_shoff, header->e_shnum * sizeof *sections) : NULL;
    for (int index = 0; sections && index < header->e_shnum; index++) {
        const Elf64_Shdr *table = &sections[index];
        if ((table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) ||
            table->sh_link >= header->e_shnum)
            continue;
        const Elf64_Shdr *names = &sections[table->sh_link];
        const Elf64_Sym *symbols = part(file, table->sh_offset, table->sh_size);
        const char *text = part(file, names->sh_offset, names->sh_size);
        if (!symbols || !text || !names->sh_size || text[names->sh_size - 1])
            continue;
        for (u64 each = 0; each < table->sh_size / sizeof *symbols; each++) {
            const Elf64_Sym *symbol = &symbols[each];
            if (offset - symbol->st_value < symbol->st_size && symbol->st_name < names->sh_size &&
                ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
                return text + symbol->st_name;
        }
    }
    return "?";
}

/* "function (module+offset)", where the offset is the one that addr2line takes. */
void name_code(u64 address, char *text, u64 room) {
    struct dl_find_object found;
    if (_dl_find_object((void *)address, &found)) {
        snprintf(text, room, "%#llx", address);
        return;
    }
    const char *path = found.dlfo_link_map->l_name;
    u64 offset = address - found.dlfo_link_map->l_addr;
    long descriptor =
        system_call(__NR_open, (long)(*path ? path : "/proc/self/exe"), O_RDONLY | O_CLOEXEC, 0, 0);
    long size = system_call(__NR_lseek, descriptor, 0, SEEK_END, 0);
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    system_call(__NR_close, descriptor, 0, 0, 0);
    struct file file = {bytes, bytes == MAP_FAILED ? 0 : size};
    snprintf(text, room, "%.300s (%s+%#llx)", function_at(file, offset),
             *path ? path : (const char *)getauxval(AT_EXECFN), offset);
    if (file.size)
        munmap(bytes, size);
}
