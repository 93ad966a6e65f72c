/* The loader is the command, and the program its argument. */
// modes: probes guard
// run: /lib64/ld-linux-x86-64.so.2 $OUT
// expect: leak count=1 bytes=48 allocated=@a
#include <stdlib.h>

void *volatile sink;

int main(void) {
    sink = malloc(48); // @a
    sink = NULL;
    return 0;
}
