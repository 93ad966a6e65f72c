/* Whatever the C library keeps after spawning, cancelling, converting and loading is no finding. */
// modes: probes guard fence
// flags: -pthread -ldl -fopenmp
// prints: done
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <glob.h>
#include <iconv.h>
#include <netdb.h>
#include <pthread.h>
#include <regex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *load(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    dlclose(dlopen("libm.so.6", RTLD_NOW));
    dlopen("no such library", RTLD_NOW);
    strerror(12345);
    for (;;)
        pause();
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, load, NULL);
    pthread_cancel(thread);
    pthread_join(thread, NULL);
    system("true");
    pclose(popen("true", "r"));
    setenv("A", "1", 1);
    setenv("A", "2", 1);
    iconv_close(iconv_open("UTF-16", "ISO-8859-2"));
    regex_t pattern;
    regcomp(&pattern, "a(b|c)*", REG_EXTENDED);
    regfree(&pattern);
    struct addrinfo *address, hints = {.ai_flags = AI_NUMERICHOST};
    if (getaddrinfo("127.0.0.1", "80", &hints, &address) == 0)
        freeaddrinfo(address);
    void *frames[8];
    free(backtrace_symbols(frames, backtrace(frames, 8)));
#pragma omp parallel num_threads(3)
    free(strdup("x"));
    puts("done");
    return 0;
}
