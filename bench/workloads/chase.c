/* Prints what one cache miss costs, by following a random cycle through MEGABYTES of memory. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int main(int argc, char **argv) {
    enum { LINE = 64 / sizeof(size_t), STEPS = 3000000 };
    if (argc != 2)
        return fputs("usage: chase MEGABYTES\n", stderr), 2;
    size_t lines = (atol(argv[1]) << 20) / 64, *next = calloc(lines, 64), at = 0;
    for (size_t line = 1; line < lines; line++) {
        size_t earlier = random() % line * LINE;
        next[line * LINE] = next[earlier];
        next[earlier] = line * LINE;
    }
    clock_t start = clock();
    for (int step = 0; step < STEPS; step++)
        at = next[at];
    printf("%.1f ns/miss, at %zu\n", 1e9 * (clock() - start) / CLOCKS_PER_SEC / STEPS, at);
}
