/* A malloc whose first bytes are a loop with -DLOOP, and otherwise trap into a signal handler. The
 * handler waits for a line, so memtrace attaches while a return into those bytes is pending. */
#define _GNU_SOURCE
#include "serve.h"
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>
#include <unistd.h>

void *__libc_malloc(size_t);
void __libc_free(void *);
static char *volatile page = (char *)&page;

#ifdef LOOP
#define START "nop; 1: test %rsp, %rsp; jz 1b;"
#else
#define START "push %rbx; mov (%rsi), %al; pop %rbx; nop;"
#endif
__asm__(".text; .p2align 4; .globl valloc; .type valloc, @function; valloc:" START
        "jmp __libc_valloc@PLT; .size valloc, . - valloc");

void *malloc(size_t size) {
    return __libc_malloc(size);
}
void free(void *block) {
    __libc_free(block);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    char line;
    (void)number, (void)info;
    puts("in the handler");
    if (read(0, &line, 1) != 1)
        _exit(2);
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RSI] = (greg_t)page;
}

static void work(const char *line) {
    (void)line;
    void *(*volatile allocate)(size_t, void *) = (void *)valloc;
    char *block = allocate(100, NULL);
    block[99] = 1;
    free(block);
}

int main(void) {
    static char other_stack[65536];
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGSEGV, &action, NULL);
    serve(work);
}
