/* Stops below one frame of each awkward kind, and prints the registers for a walk. */
#include <alloca.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FRAME __attribute__((noipa)) static
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

FRAME void innermost(void) {
    void **frame = __builtin_frame_address(0);
    char byte;
    printf("ready %p %p %p\n", frame[1], (void *)(frame + 2), frame[0]);
    fflush(stdout);
    KEEP(read(0, &byte, 1));
    _exit(0);
}

FRAME void handler(int number) {
    innermost();
    KEEP(number);
}

FRAME void interrupted(volatile int *nowhere) {
    *nowhere = 1;
}

FRAME void realigned(int size) {
    _Alignas(64) char aligned[64];
    KEEP(aligned);
    KEEP(alloca(size));
    interrupted(NULL);
    KEEP(aligned);
}

FRAME int compare(const void *left, const void *right) {
    realigned(*(const int *)left);
    return left < right;
}

FRAME void large(void) {
    int numbers[50000] = {40, 40};
    qsort(numbers, 2, sizeof *numbers, compare);
    KEEP(numbers);
}

FRAME void variable(int size) {
    KEEP(alloca(size));
    large();
    KEEP(size);
}

int main(int count, char **arguments) {
    signal(SIGSEGV, handler);
    variable(count * 100);
    KEEP(arguments);
}
