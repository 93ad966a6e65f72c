/* A pointer left in memory that a new block has taken over, unwritten, holds nothing. */
// modes: guard fence
// expect: leak count=1 bytes=48 allocated=@a
#include <stdlib.h>

void *volatile *volatile owner;

int main(void) {
    owner = malloc(128);
    owner[8] = malloc(48); // @a
    free((void *)owner);
    owner = malloc(128);
    return 0;
}
