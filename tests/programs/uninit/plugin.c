#include <stdio.h>
#include <stdlib.h>

char *volatile bytes;

void work(void) {
    bytes = malloc(8); // @plugin
    printf("%d\n", bytes[6]);
}
