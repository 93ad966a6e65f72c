/* Stands in for a workload's usleep, so that it waits exactly until a tool has attached. */
#include <stdio.h>

int await_line(unsigned microseconds) {
    (void)microseconds;
    puts("ready");
    fflush(stdout);
    return getchar() == EOF;
}
