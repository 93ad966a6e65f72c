/* Uses every call of memtrace.h. It is valid C and C++. */
#include <memtrace.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *volatile text, *volatile bytes, *volatile others;

static void *allocate_and_damage(void *unused) {
    others = (char *)calloc(1, 100000);
    others[100000] = 'x';
    return unused;
}

static void log_line(const char *line, void *prefix) {
    char *copy = strdup(line);
    printf("%s%s\n", (const char *)prefix, copy);
    free(copy);
}

int main(int argc, char **argv) {
    memtrace_check_heap();
    memtrace_section section = memtrace_begin_section();
    if (argc > 1)
        memtrace_halt_at(section + atoi(argv[1]));
    size_t before = memtrace_live_bytes(), calls = memtrace_allocations();
    text = strcpy((char *)malloc(12), "hello there");
    fputs("made one\n", stderr);
    bytes = (char *)calloc(1, 3);
    printf("grew by %zu in %zu\n", memtrace_live_bytes() - before, memtrace_allocations() - calls);
    printf("left %zu\n", memtrace_list_leaks(section, MEMTRACE_THIS_THREAD));
    memtrace_list_leaks(section, MEMTRACE_HEX);

    pthread_t thread;
    pthread_create(&thread, NULL, allocate_and_damage, NULL);
    pthread_join(thread, NULL);
    printf("top %zu, peak %d\n", memtrace_top_thread_bytes(),
           memtrace_peak_bytes() > 100000 && memtrace_top_thread());
    printf("mine %zu\n", memtrace_check_thread());
    printf("all %zu\n", memtrace_check_heap_message("after the thread"));
    printf("pointers %zu %zu\n", memtrace_check_pointer(text + 3), memtrace_check_pointer(&thread));

    memtrace_set_log(log_line, (void *)"log: ");
    memtrace_set_heap_limit(200000);
    free(bytes = (char *)realloc(bytes, 150000));
    memtrace_set_log(NULL, NULL);
}
