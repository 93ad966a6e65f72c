/* Each argument names a scene to play. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <syslog.h>
#include <unistd.h>

#define SCENE __attribute__((noipa)) void

static char **rest;

static inline __attribute__((always_inline)) int open_null(void) {
    return open("/dev/null", O_RDONLY);
}

/* libc has no part in this call. */
static long raw(long call, long argument) {
    __asm__ volatile("syscall" : "+a"(call) : "D"(argument) : "rcx", "r11", "memory");
    return call;
}

SCENE leak(void) {
    open_null();
}

SCENE leak_unseen(void) {
    raw(SYS_dup, STDIN_FILENO);
}

SCENE close_unseen(void) {
    raw(SYS_close, open_null());
}

static int open_and_close_for_parent(void *number) {
    raw(SYS_dup, STDIN_FILENO);
    return raw(SYS_close, (long)number);
}

/* Another process has the same table, so this one makes neither call. */
SCENE share_table(void) {
    static _Alignas(16) char stack[1 << 16];
    long number = open_null();
    clone(open_and_close_for_parent, stack + sizeof stack, CLONE_VM | CLONE_FILES | SIGCHLD,
          (void *)number);
    wait(NULL);
}

SCENE fail(void) {
    errno = 0;
    if (open("missing", O_RDONLY) != -1 || errno != ENOENT || close(999) != -1 || errno != EBADF)
        abort();
    errno = EDOM;
    if (fclose(fmemopen("text", 4, "r")) || close(open_null()) || errno != EDOM)
        abort();
}

SCENE close_all(void) {
    open_null(), open_null();
    closefrom(3);
}

SCENE fork_and_wait(void) {
    if (fork() == 0)
        exit(0);
    wait(NULL);
}

SCENE leak_in_child(void) {
    if (fork() == 0)
        exit(open_null() < 0);
    wait(NULL);
}

/* The child's table is its own: neither call concerns the parent. */
SCENE leak_around_vfork(void) {
    int number = open_null();
    if (vfork() == 0) {
        close(number);
        open("/dev/zero", O_RDONLY), open("/dev/zero", O_RDONLY);
        _exit(0);
    }
    wait(NULL);
}

SCENE exec_rest(void) {
    open("/dev/zero", O_RDONLY | O_CLOEXEC);
    open("/dev/zero", O_RDONLY);
    execv("/proc/self/exe", rest);
}

static void *open_and_close(void *unused) {
    for (int round = 0; round < 5000; round++)
        close(open_null());
    return unused;
}

static void *leak_now_and_then(void *unused) {
    for (int round = 0; round < 5000; round++)
        if (round % 50)
            close(open_null());
        else
            open("/dev/zero", O_RDONLY);
    return unused;
}

SCENE race(void) {
    pthread_t threads[4];
    for (int index = 0; index < 4; index++)
        pthread_create(&threads[index], NULL, index ? open_and_close : leak_now_and_then, NULL);
    for (int index = 0; index < 4; index++)
        pthread_join(threads[index], NULL);
}

static void *leak_and_return(void *unused) {
    leak();
    return unused;
}

SCENE leak_after_main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, leak_and_return, NULL);
    pthread_exit(NULL);
}

static void *use_own_table(void *unused) {
    unshare(CLONE_FILES);
    closefrom(3);
    open_null(), open_null();
    return unused;
}

SCENE unshare_table(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, use_own_table, NULL);
    pthread_join(thread, NULL);
}

SCENE burst(void) {
    for (int round = 0; round < 900; round++)
        open_null();
}

static void on_urgent(int number) {
    _exit(number);
}

SCENE handle_urgent(void) {
    signal(SIGURG, on_urgent);
}

SCENE leak_in_plugins(void) {
    for (const char *const *name = (const char *[]){"FIRST", "SECOND", NULL}; *name; name++) {
        void *plugin = dlopen(getenv(*name), RTLD_NOW);
        ((void (*)(void))dlsym(plugin, "enter"))();
        dlclose(plugin);
    }
}

/* In a /dev of its own, where it is its own log daemon. */
SCENE use_syslog(void) {
    if (unshare(CLONE_NEWNS) || mount("", "/", "", MS_REC | MS_PRIVATE, "") ||
        mount("none", "/dev", "tmpfs", 0, ""))
        abort();
    int daemon = socket(AF_UNIX, SOCK_DGRAM, 0);
    if (bind(daemon, (void *)&(struct sockaddr_un){AF_UNIX, "/dev/log"},
             sizeof(struct sockaddr_un)))
        abort();
    syslog(LOG_INFO, "hello");
    dup2(daemon, STDIN_FILENO);
    close(daemon);
}

SCENE lower_limit(void) {
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){500, 500});
}

static void *open_log(void *unused) {
    for (; open("/dev/zero", O_RDONLY) >= 0; usleep(20000))
        close(open_null());
    return unused;
}

SCENE leak_steadily(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, open_log, NULL);
}

SCENE fill_pool(void) {
    for (int round = 0; round < 8; round++)
        open_null();
}

SCENE churn(void) {
    for (int round = 0; round < 400000; round++)
        close(dup(STDIN_FILENO));
}

static void play(const char *name) {
    ((void (*)(void))dlsym(RTLD_DEFAULT, name))();
}

SCENE serve(void) {
    char line[64];
    for (puts("ready"); !fflush(stdout) && scanf("%63s", line) == 1; puts("done"))
        play(line);
}

int main(int count, char **arguments) {
    for (rest = arguments + 1; rest < arguments + count; rest++)
        play(*rest);
}
