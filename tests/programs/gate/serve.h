/* The loop of a target: says "ready", and answers each line with "done". */
#include <stdio.h>

static void serve(void (*work)(const char *line)) {
    char line[64];
    setvbuf(stdout, NULL, _IONBF, 0);
    for (puts("ready"); fgets(line, sizeof line, stdin); puts("done"))
        work(line);
}

/* Overwrites what finished calls left on the stack, so that a lost block is truly lost. */
__attribute__((noipa, unused)) static void wipe_stack(void) {
    volatile char bytes[16384];
    for (unsigned at = 0; at < sizeof bytes; at++)
        bytes[at] = 0;
}
