/* A coroutine whose stack is a local array exits; the frames below that array are still alive. */
// modes: probes guard fence
#include <stdlib.h>
#include <ucontext.h>

static ucontext_t scheduler, coroutine;

static void finish(void) { exit(0); }

__attribute__((noipa)) static void run(void) {
    void *volatile held = malloc(48);
    swapcontext(&scheduler, &coroutine);
    free(held);
}

int main(void) {
    char stack[1 << 16];
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    makecontext(&coroutine, finish, 0);
    run();
    return 1;
}
