/* Loses a block from code that it generates, and names that code in a perf map. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* push %rbp; mov %rsp, %rbp; call *%rsi; pop %rbp; ret */
static const unsigned char CODE[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3};

int main(void) {
    void *code =
        mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
    memcpy(code, CODE, sizeof CODE);
    for (int i = 0; i < 10; i++)
        ((void (*)(size_t, void *(*)(size_t)))code)(72, malloc);
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    FILE *map = fopen(path, "wx");
    fprintf(map, "%lx %zx JS:*grow app.js:3\n", (unsigned long)code, sizeof CODE);
    fclose(map);
    puts(path);
}
