/* Makes the error that its argument names, then prints "done". */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define ACT __attribute__((noipa)) static void

char *volatile block, *volatile row[16];
volatile char sink;
static size_t size = 24;

ACT poke(char *pointer, long offset) {
    ((volatile char *)pointer)[offset] = 'x';
}

ACT peek(char *pointer, long offset) {
    sink = ((volatile char *)pointer)[offset];
}

ACT overflow(void) {
    poke(block = malloc(size), size);
    free(block);
}

ACT far_overflow(void) {
    poke(block = malloc(size), size + 100);
    free(block);
}

ACT underflow(void) {
    poke(block = malloc(size), -1);
    free(block);
}

ACT read_before(void) {
    peek(block = malloc(size), -1);
    free(block);
}

ACT read_freed(void) {
    free(block = malloc(size));
    peek(block, 0);
}

ACT write_freed(void) {
    free(block = malloc(size));
    poke(block, size / 2);
}

ACT write_freed_then_churn(void) {
    write_freed();
    for (int i = 0; i < 300000; i++)
        free(block = malloc(size));
    _exit(puts("done") < 0 || fflush(stdout));
}

ACT double_free(void) {
    free(block = malloc(size));
    free(block);
}

ACT long_overflow(void) {
    for (int i = 0; i < 16; i++)
        row[i] = malloc(i == 4 ? 17 : i % 2 ? 24 : 100);
    for (size_t i = 0; i < size; i++)
        poke(row[4], i);
    for (int i = 16; i--;)
        free(row[i]);
}

ACT long_underflow(void) {
    row[0] = malloc(24), row[1] = malloc(17);
    for (int i = 1; i <= 24; i++)
        poke(row[1], -i);
    free(row[0]), free(row[1]);
}

ACT overflow_then_crash(void) {
    for (int i = 0; i < 16; i++)
        row[i] = malloc(24);
    for (size_t i = 0; i <= size; i++)
        poke(row[4], i);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    abort();
}

ACT overflow_then_exec(void) {
    poke(block = malloc(size), size);
    execlp("echo", "echo", "done", NULL);
}

ACT leak(void) {
    block = malloc(size);
    block = NULL;
}

ACT many_reads(void) {
    for (int i = 0; i < 2000; i++) {
        peek(block = malloc(32), 32);
        free(block);
    }
}

ACT many_blocks(void) {
    void **blocks = calloc(40000, sizeof *blocks);
    for (int i = 0; i < 40000; i++)
        blocks[i] = malloc(8);
    block = (char *)blocks;
}

static void *read_with_signals_blocked(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    read_freed();
    return unused;
}

ACT blocked_signals(void) {
    pthread_t thread;
    signal(SIGSEGV, _exit);
    pthread_create(&thread, NULL, read_with_signals_blocked, NULL);
    pthread_join(thread, NULL);
}

ACT null_pointer(void) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    poke(NULL, 0);
}

ACT show_fills(void) {
    unsigned char *volatile bytes = malloc(size);
    printf("new %x, redzone %x, ", bytes[0], bytes[size]);
    free(bytes);
    printf("freed %x\n", bytes[0]);
}

ACT trample_ring(void) {
    char line[256];
    unsigned long start, end;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "memtrace-ring") && sscanf(line, "%lx-%lx", &start, &end) == 2)
            memset((void *)start, size, 1 << 16);
    fclose(maps);
    for (int i = 0; i < 600000; i++)
        free(block = malloc(8));
}

/* A record begins with the block's size, shifted by 20, and its offset in 16 bytes. */
ACT trample_record(void) {
    char line[256];
    volatile unsigned long start, end, from = 333;
    block = malloc(from);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "rw-p 00000000 00:00 0") && !strchr(line, '[') &&
            sscanf(line, "%lx-%lx", &start, &end) == 2 && end - start == 2 << 20)
            for (unsigned long *word = (void *)start; word < (unsigned long *)end; word++)
                if (*word == (from << 20 | 1))
                    memset(word, 'x', 32);
    fclose(maps);
    free(block);
}

#define ERROR(name)                                                                                \
    { #name, name }
static const struct {
    const char *name;
    void (*make)(void);
} errors[] = {
    ERROR(overflow),
    ERROR(far_overflow),
    ERROR(underflow),
    ERROR(read_before),
    ERROR(read_freed),
    ERROR(write_freed),
    ERROR(write_freed_then_churn),
    ERROR(double_free),
    ERROR(long_overflow),
    ERROR(long_underflow),
    ERROR(overflow_then_crash),
    ERROR(overflow_then_exec),
    ERROR(leak),
    ERROR(many_reads),
    ERROR(many_blocks),
    ERROR(blocked_signals),
    ERROR(null_pointer),
    ERROR(show_fills),
    ERROR(trample_ring),
    ERROR(trample_record),
};

/* usage: errors NAME [SIZE] */
int main(int argc, char **argv) {
    if (argc > 2)
        size = atol(argv[2]);
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (!strcmp(argv[1], errors[i].name))
            errors[i].make();
    puts("done");
}
