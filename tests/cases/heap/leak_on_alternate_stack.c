/* A stack passes from a signal stack to the interrupted code, and quick_exit ends the program. */
// modes: probes guard fence
// flags: -no-pie
// expect: leak count=1 bytes=48 allocated=@a,@raise
#include <signal.h>
#include <stdlib.h>
#include <string.h>

void *volatile sink;
static char stack[1 << 16];

static void on_signal(int number) {
    sink = malloc(48); // @a
    sink = NULL;
}

int main(void) {
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1); // @raise
    explicit_bzero(stack, sizeof stack);
    quick_exit(0);
}
