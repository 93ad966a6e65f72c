/* Obeys one word per line of input, and answers "ok". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *volatile kept, *volatile sink;

__attribute__((noipa)) static void lose(void) {
    sink = malloc(48);
    sink = NULL;
}

__attribute__((noipa)) static void obey(const char *order) {
    if (!strcmp(order, "leak"))
        lose();
    else if (!strcmp(order, "overflow"))
        (kept = malloc(20))[20] = 'x';
    else if (!strcmp(order, "stale"))
        free(sink = malloc(40)), sink[8] = 'x';
    else if (!strcmp(order, "twice"))
        free(sink = malloc(8)), free(sink);
    for (int i = 0; !strcmp(order, "churn") && i < 1000000; i++)
        free(sink = malloc(8));
}

int main(void) {
    setlinebuf(stdout);
    puts("ready");
    for (char order[16]; scanf("%15s", order) == 1; puts("ok"))
        obey(order);
}
