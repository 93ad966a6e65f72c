/* Obeys one order on each line of input, and answers "done". */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK = 1000, BLOCKS = 2000, SITES = 20 };
static void *volatile kept[SITES][BLOCKS];
static volatile uintptr_t hidden[BLOCKS];

__attribute__((noipa)) static void lose(void) {
    for (int i = 0; i < BLOCKS; i++) {
        void *volatile block = malloc(BLOCK);
        (void)block;
    }
}

/* Each depth is a site of its own. */
__attribute__((noipa)) static void keep(int site, int depth) {
    if (depth)
        keep(site, depth - 1);
    else
        for (int i = 0; i < BLOCKS; i++)
            kept[site][i] = malloc(BLOCK);
    __asm__ volatile("");
}

__attribute__((noipa)) static void hide(void) {
    for (int i = 0; i < BLOCKS; i++)
        hidden[i] = ~(uintptr_t)malloc(BLOCK);
}

static void work_in_children(int count) {
    while (count--) {
        if (fork() == 0) {
            lose();
            _exit(0);
        }
        wait(NULL);
    }
}

int main(void) {
    char order[32];
    setlinebuf(stdout);
    for (puts("ready"); fgets(order, sizeof order, stdin); puts("done")) {
        if (!strcmp(order, "lose\n"))
            lose();
        for (int site = 0; site < SITES && !strcmp(order, "keep\n"); site++)
            keep(site, site);
        if (!strcmp(order, "hide\n"))
            hide();
        for (int i = 0; i < BLOCKS / 2 && !strcmp(order, "free half\n"); i++)
            free((void *)~hidden[i]);
        if (!strncmp(order, "fork ", 5))
            work_in_children(atoi(order + 5));
    }
}
