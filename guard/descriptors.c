/* --fds: wraps the C library's calls that open or close a descriptor.
 * libc's headers are left out: each of these takes its arguments in the same six registers. */
#include <errno.h>
#include <string.h>

#include "guard.h"

static void read_program(void *to, u32 size, u64 address) {
    memcpy(to, (void *)address, size); /* the kernel has just accepted it */
}

#include "../bpf/descriptors.h"

typedef long wrapped(u64, u64, u64, u64, u64, u64, u64);

int fileno_unlocked(void *stream);
int dirfd(void *folder);

/* How a function that is no plain system call tells of its descriptor. */
enum form {
    FORM_SYSCALL = 1000, /* the first argument says which */
    FORM_OPENS_STREAM,
    FORM_OPENS_FOLDER,
    FORM_OPENS_TERMINALS,
    FORM_FORKS_TERMINAL,
    FORM_REOPENS_STREAM,
    FORM_CLOSES_STREAM,
    FORM_CLOSES_FOLDER,
    FORM_CLOSES_FROM,
};

/* clang-format off */
#define FUNCTIONS(X) \
    X(open, CALL_OPEN) X(open64, CALL_OPEN) X(__open, CALL_OPEN) X(__open64, CALL_OPEN) \
    X(__open_2, CALL_OPEN) X(__open64_2, CALL_OPEN) X(creat, CALL_OPEN) X(creat64, CALL_OPEN) \
    X(openat, CALL_OPEN) X(openat64, CALL_OPEN) X(__openat_2, CALL_OPEN) \
    X(__openat64_2, CALL_OPEN) X(open_by_handle_at, CALL_OPEN) \
    X(mkstemp, CALL_OPEN) X(mkstemp64, CALL_OPEN) X(mkstemps, CALL_OPEN) X(mkstemps64, CALL_OPEN) \
    X(mkostemp, CALL_OPEN) X(mkostemp64, CALL_OPEN) X(mkostemps, CALL_OPEN) \
    X(mkostemps64, CALL_OPEN) X(shm_open, CALL_OPEN) X(mq_open, CALL_OPEN) \
    X(__mq_open_2, CALL_OPEN) X(memfd_create, CALL_OPEN) X(posix_openpt, CALL_OPEN) \
    X(getpt, CALL_OPEN) X(socket, CALL_OPEN) X(accept, CALL_OPEN) X(accept4, CALL_OPEN) \
    X(epoll_create, CALL_OPEN) X(epoll_create1, CALL_OPEN) X(eventfd, CALL_OPEN) \
    X(timerfd_create, CALL_OPEN) X(inotify_init, CALL_OPEN) X(inotify_init1, CALL_OPEN) \
    X(fanotify_init, CALL_OPEN) X(pidfd_open, CALL_OPEN) X(pidfd_getfd, CALL_OPEN) \
    X(open_tree, CALL_OPEN) X(fsopen, CALL_OPEN) X(fsmount, CALL_OPEN) X(fspick, CALL_OPEN) \
    X(signalfd, CALL_SIGNALFD) X(pipe, CALL_PIPE) X(pipe2, CALL_PIPE) \
    X(socketpair, CALL_SOCKETPAIR) X(recvmsg, CALL_RECVMSG) X(recvmmsg, CALL_RECVMMSG) \
    X(dup, CALL_DUP) X(dup2, CALL_DUP2) X(dup3, CALL_DUP3) \
    X(fcntl, CALL_FCNTL) X(fcntl64, CALL_FCNTL) X(ioctl, CALL_IOCTL) \
    X(close, CALL_CLOSE) X(__close, CALL_CLOSE) X(mq_close, CALL_CLOSE) \
    X(close_range, CALL_CLOSE_RANGE) X(closefrom, FORM_CLOSES_FROM) X(syscall, FORM_SYSCALL) \
    X(fopen, FORM_OPENS_STREAM) X(fopen64, FORM_OPENS_STREAM) X(tmpfile, FORM_OPENS_STREAM) \
    X(tmpfile64, FORM_OPENS_STREAM) X(setmntent, FORM_OPENS_STREAM) \
    X(freopen, FORM_REOPENS_STREAM) X(freopen64, FORM_REOPENS_STREAM) \
    X(fclose, FORM_CLOSES_STREAM) X(pclose, FORM_CLOSES_STREAM) X(endmntent, FORM_CLOSES_STREAM) \
    X(opendir, FORM_OPENS_FOLDER) X(closedir, FORM_CLOSES_FOLDER) \
    X(unshare, CALL_UNSHARE) X(openpty, FORM_OPENS_TERMINALS) X(forkpty, FORM_FORKS_TERMINAL)
/* clang-format on */

enum { READ_ONLY = 0 };

static bool tracking;

static void send(struct call *call, enum descriptor_event kind, u64 number, u64 last) {
    writer_event(&guard.writer, call->lane, kind, FAMILY_DESCRIPTOR, number, last, call->number);
}

static void record(const struct caller *caller, u64 number, const u64 *arguments, long result) {
    struct change change;
    enum descriptor_event kind =
        describe_change(&change, number, arguments, result, thread.id == guard.pid);
    if (kind == DESCRIPTOR_UNCHANGED || !tracking)
        return;
    long next = change.first;
    while (next == NO_NUMBER_YET)
        next = next_number(&change);
    if (next < 0 || !call_is_possible() || !guard.writer.ring)
        return;
    int saved = errno;
    struct call call;
    call_begin(&call, kind == DESCRIPTOR_CLOSED ? NULL : caller, ENTRY_NONE);
    for (; next != NO_NUMBER_LEFT; next = next_number(&change))
        if (next >= 0)
            send(&call, kind, next, change.last);
    call_end(&call);
    errno = saved;
}

/* A stream in memory has no descriptor. */
static int number_of(void *stream, int (*ask)(void *)) {
    int saved = errno, number = stream ? ask(stream) : -1;
    errno = saved;
    return number;
}

void descriptors_note_stream(const struct caller *caller, void *stream) {
    record(caller, CALL_OPEN, (u64[4]){0}, number_of(stream, fileno_unlocked));
}

static void record_closing(u64 first, u64 last) {
    if ((int)first >= 0)
        record(NULL, CALL_CLOSE_RANGE, (u64[4]){first, last}, 0);
}

static __attribute__((noinline)) long call_and_record(const struct caller *caller, u64 form,
                                                      wrapped *function, const u64 *given) {
    if (!function)
        return errno = ENOSYS, -1;
    start_if_needed();
    int closing = form == FORM_CLOSES_STREAM    ? number_of((void *)given[0], fileno_unlocked)
                  : form == FORM_REOPENS_STREAM ? number_of((void *)given[2], fileno_unlocked)
                  : form == FORM_CLOSES_FOLDER  ? number_of((void *)given[0], dirfd)
                                                : -1;
    long result = function(given[0], given[1], given[2], given[3], given[4], given[5], given[6]);
    record_closing(closing, closing);
    switch (form) {
    case FORM_SYSCALL:
        record(caller, given[0], given + 1, result == -1 ? -errno : result);
        break;
    case FORM_OPENS_STREAM:
    case FORM_REOPENS_STREAM:
        descriptors_note_stream(caller, (void *)result);
        break;
    case FORM_OPENS_FOLDER:
        record(caller, CALL_OPEN, given, number_of((void *)result, dirfd));
        break;
    case FORM_OPENS_TERMINALS:
        for (int end = 0; end < 2 && !(int)result; end++)
            record(caller, CALL_OPEN, given, *(int *)given[end]);
        break;
    case FORM_FORKS_TERMINAL:
        if ((int)result > 0)
            record(caller, CALL_OPEN, given, *(int *)given[0]);
        break;
    case FORM_CLOSES_FROM:
        record_closing((int)given[0] < 0 ? 0 : given[0], -1u);
        break;
    default:
        record(caller, form, given, (int)result == -1 ? -errno : (int)result);
    }
    return result;
}

/* Without --fds a wrapper is one jump, and leaves no frame in anyone's stack. */
#define WRAP(name, form)                                                                           \
    static wrapped *next_##name;                                                                   \
    static long follow_##name(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g) {                   \
        wrapped *next = next_##name ?: dlsym(RTLD_NEXT, #name);                                    \
        return call_and_record(CALLER, form, next, (u64[]){a, b, c, d, e, f, g});                  \
    }                                                                                              \
    __attribute__((used)) wrapped *target_##name = follow_##name;                                  \
    EXPORT __attribute__((naked)) void wrap_##name(void) __asm__(#name);                           \
    void wrap_##name(void) {                                                                       \
        __asm__("jmp *target_" #name "(%rip)");                                                    \
    }

FUNCTIONS(WRAP)

/* Now, since dlsym takes the loader's lock, which a signal handler or a thread must not wait for.
 */
__attribute__((constructor)) static void find_wrapped(void) {
    start_if_needed();
#define FIND(name, form) {#name, &next_##name, &target_##name},
    static const struct {
        const char *name;
        wrapped **next, **target;
    } functions[] = {FUNCTIONS(FIND)};
    for (u64 index = 0; index < sizeof functions / sizeof *functions; index++)
        if ((*functions[index].next = dlsym(RTLD_NEXT, functions[index].name)) && !tracking)
            *functions[index].target = *functions[index].next;
}

static void send_inherited(struct call *call, long folder) {
    struct entry_of_folder {
        u64 inode, offset;
        u16 bytes;
        u8 type;
        char name[];
    } *entry;
    _Alignas(8) char entries[1024];
    long length;
    while ((length = system_call(__NR_getdents64, folder, (long)entries, sizeof entries, 0)) > 0)
        for (long at = 0; at < length; at += entry->bytes) {
            entry = (struct entry_of_folder *)(entries + at);
            long number = 0;
            for (const char *digit = entry->name; *digit; digit++)
                number = number * 10 + *digit - '0';
            if (entry->name[0] != '.' && number != folder)
                send(call, DESCRIPTOR_INHERITED, number, 0);
        }
    if (length < 0)
        writer_event(&guard.writer, call->lane, EVENT_LOSS, 0, 0, 0, 0);
}

/* After exec or fork. By the time that memtrace can look, the program has opened its own. */
void descriptors_start(void) {
    tracking = true;
    if (!guard.writer.ring)
        return;
    struct call call;
    call_begin(&call, NULL, ENTRY_NONE);
    long folder = system_call(__NR_open, (long)"/proc/self/fd", READ_ONLY, 0, 0);
    send_inherited(&call, folder);
    system_call(__NR_close, folder, 0, 0, 0);
    call_end(&call);
}
