/* The program forks into the background, and the daemon leaks. */
// modes: probes guard
// expect: leak count=1 bytes=48 allocated=@a
#include <stdlib.h>
#include <unistd.h>

void *volatile sink, *volatile settings;

int main(void) {
    settings = malloc(80);
    daemon(0, 0);
    sink = malloc(48); // @a
    sink = NULL;
    free(settings);
    return 0;
}
