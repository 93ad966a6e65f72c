/* Each argument names a way to use unset heap bytes, or to be hard to compare. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SCENE static __attribute__((noipa)) void

struct record {
    char tag;
    int count;
    double share;
    char *name;
    unsigned char flags[8];
};

/* Keeps the compiler from knowing that the bytes are unset. */
static __attribute__((noipa)) void *hide(void *block) {
    return block;
}

#define NEW(bytes) hide(malloc(bytes))
#define RECORD ((struct record *)NEW(sizeof(struct record)))

SCENE nonzero(void) {
    puts(RECORD->count ? "yes" : "no"); // @nonzero
}

SCENE negative(void) {
    puts(RECORD->count < 0 ? "yes" : "no"); // @negative
}

SCENE positive(void) {
    puts(RECORD->count > 1 << 24 ? "yes" : "no"); // @positive
}

SCENE below_zero(void) {
    puts(RECORD->share < -1 ? "yes" : "no"); // @below_zero
}

SCENE bit(void) {
    fputs(RECORD->flags[5] & 8 ? "yes\n" : "no\n", stderr); // @bit
}

SCENE crash(void) {
    char *name = RECORD->name; // @crash
    printf("%d\n", name ? *name : 0);
}

SCENE hang(void) {
    for (volatile char *tag = NEW(1); *tag;) // @hang
        puts("again"), usleep(100);
}

SCENE padding(void) {
    struct record *one = NEW(8);   // @padding
    struct record *other = NEW(8); // @twin
    one->tag = other->tag = 'x', one->count = other->count = 1;
    printf("%d\n", !memcmp(hide(one), hide(other), 8));
}

SCENE together(void) {
    char *one = NEW(16);   // @one
    char *other = NEW(32); // @other
    printf("%d\n", one[3] && other[20]);
}

SCENE behind(void) {
    if (*(char *)NEW(1))                    // @gate
        *(char *)NEW(2) ? puts("both") : 0; // @behind
}

SCENE apart(void) {
    char *bytes = NEW(100);
    printf("%d %d\n", bytes[10], bytes[90]);
}

SCENE far(void) {
    printf("%d\n", ((char *)NEW(3 << 20))[3000000]); // @far
}

SCENE grown(void) {
    char *bytes = hide(calloc(2000, 1));
    bytes = hide(realloc(bytes, 2010)); // @grown
    printf("%d %d\n", bytes[1999], bytes[2004]);
}

/* Gives one call 2^8 stacks. */
#define LEVEL(name, inner)                                                                         \
    SCENE name(int path, int chosen) {                                                             \
        inner(2 * path, chosen);                                                                   \
        inner(2 * path + 1, chosen);                                                               \
        hide(NULL);                                                                                \
    }
SCENE leaf(int path, int chosen) {
    char *bytes = NEW(4); // @leaf
    if (path == chosen || chosen < 0)
        printf("%d\n", bytes[2]);
    free(bytes);
}
// clang-format off
LEVEL(l1, leaf) LEVEL(l2, l1) LEVEL(l3, l2) LEVEL(l4, l3)
LEVEL(l5, l4) LEVEL(l6, l5) LEVEL(l7, l6) LEVEL(l8, l7)
    // clang-format on

    SCENE one_of_many(void) {
    l8(0, 171);
}

SCENE all_of_many(void) {
    l8(0, -1);
}

SCENE forked(void) {
    if (!fork())
        nonzero(), exit(0);
    wait(NULL);
}

SCENE plugin(void) {
    void *library = dlopen(getenv("PLUGIN"), RTLD_NOW);
    ((void (*)(void))dlsym(library, "work"))();
    dlclose(library);
}

SCENE address(void) {
    printf("%p\n", NEW(8));
}

SCENE first_line(void) {
    char line[80];
    fputs(fgets(line, sizeof line, stdin), stdout);
}

SCENE report(void) {
    FILE *file = fopen("out", "a");
    fprintf(file, "count %d\n", RECORD->count); // @report
    fclose(file);
}

/* Says that it is ready only under a fill, and then waits with a child in another session. */
SCENE linger(void) {
    if (!*(char *)NEW(1))
        return;
    if (!fork()) {
        setsid();
        FILE *file = fopen("out", "w");
        fprintf(file, "%d %d\n", getppid(), getpid());
        fclose(file);
    }
    for (;;)
        pause();
}

int main(int count, char **arguments) {
#define TRY(scene) strcmp(arguments[index], #scene) ? (void)0 : scene()
    for (int index = 1; index < count; index++) {
        TRY(nonzero), TRY(negative), TRY(positive), TRY(below_zero), TRY(bit), TRY(crash);
        TRY(hang), TRY(padding), TRY(together), TRY(behind), TRY(apart), TRY(far), TRY(grown);
        TRY(one_of_many), TRY(all_of_many), TRY(forked), TRY(plugin), TRY(address);
        TRY(first_line), TRY(report), TRY(linger);
    }
}
