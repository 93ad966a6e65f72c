/* The link to memtrace. Each address space makes a ring and hands it over through a socket. It
 * waits for no answer and keeps no descriptor, so the program may close them all. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "uninit.h"

/* MEMTRACE_LINK is the socket's name, a secret, and a digit made of these flags. */
enum { TICKS_AGREE = 1, HOLDS_ERRORS = 2, TRACKS_DESCRIPTORS = 4 };
enum { NAME_BYTES = 32, SECRET_BYTES = 32, LINK_BYTES = NAME_BYTES + SECRET_BYTES + 1 };
enum { LONGEST_LANE = 1 << 20, SHORTEST_LANE = 1 << 13 };

struct greeting {
    char secret[SECRET_BYTES];
    u64 state, started;
    u64 parent; /* the parent's pid after a fork, 0 after exec */
};

static char link_text[LINK_BYTES];

static u64 longest_lane(void) {
    u64 longest = LONGEST_LANE;
    struct rlimit space, file;
    getrlimit(RLIMIT_AS, &space);
    getrlimit(RLIMIT_FSIZE, &file);
    while (longest > SHORTEST_LANE &&
           (ring_bytes(longest) > space.rlim_cur / 32 || ring_bytes(longest) > file.rlim_cur))
        longest /= 2;
    return ring_bytes(longest) > file.rlim_cur ? 0
                                               : longest; /* or SIGXFSZ would kill the program */
}

static bool greet(long connection, int ring, u32 parent) {
    struct greeting greeting = {.state = (u64)&guard, .started = guard.started, .parent = parent};
    memcpy(greeting.secret, link_text + NAME_BYTES, SECRET_BYTES);
    /* Where ptrace is forbidden, memtrace may be unable to open this itself. */
    int files[] = {ring,
                   system_call(__NR_open, (long)"/proc/self/mem", O_RDONLY | O_CLOEXEC, 0, 0)};
    u64 bytes = files[1] < 0 ? sizeof ring : sizeof files;
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof files)];
    } control = {.header = {CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), files, sizeof files);
    struct msghdr message = {.msg_iov = &(struct iovec){&greeting, sizeof greeting},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    long sent = system_call(__NR_sendmsg, connection, (long)&message, MSG_NOSIGNAL, 0);
    system_call(__NR_close, files[1], 0, 0, 0);
    return sent > 0;
}

static void hand_over_ring(long connection, u32 parent) {
    u64 longest = longest_lane(), bytes = ring_bytes(longest);
    long file = system_call(__NR_memfd_create, (long)"memtrace-ring",
                            MFD_CLOEXEC | MFD_ALLOW_SEALING, 0, 0);
    struct ring *ring = MAP_FAILED;
    if (longest && !system_call(__NR_ftruncate, file, bytes, 0, 0))
        ring = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (ring != MAP_FAILED) {
        system_call(__NR_madvise, (long)ring, bytes, MADV_DONTFORK, 0);
        system_call(__NR_madvise, (long)ring, bytes, MADV_DONTDUMP, 0);
        struct ucred reader = {0};
        getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &reader, &(socklen_t){sizeof reader});
        bool ticks_agree = link_text[LINK_BYTES - 1] & TICKS_AGREE;
        writer_open(&guard.writer, ring,
                    (struct writer_options){longest, reader.pid, true, ticks_agree});
        guard.ranges[0] = (struct range){.start = (u64)ring, .end = (u64)ring + bytes};
        ring->closed = !greet(connection, file, parent);
    }
    system_call(__NR_close, file, 0, 0, 0);
}

/* With `text` NULL, links a forked child as its parent was. If memtrace cannot be reached, the
 * program runs on and memtrace, if it lives, misses the process and says so. */
void link_open(const char *text, u32 parent) {
    if (uninit_open(text))
        return;
    if (text && strlen(text) == LINK_BYTES)
        memcpy(link_text, text, LINK_BYTES);
    guard.ranges[0] = (struct range){0};
    struct sockaddr_un address = {AF_UNIX, ""};
    memcpy(address.sun_path + 1, link_text, NAME_BYTES);
    long connection =
        system_call(__NR_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, 0);
    u64 length = offsetof(struct sockaddr_un, sun_path) + 1 + NAME_BYTES;
    if (!system_call(__NR_connect, connection, (long)&address, length, 0))
        hand_over_ring(connection, parent);
    system_call(__NR_close, connection, 0, 0, 0);
    if (link_text[LINK_BYTES - 1] & TRACKS_DESCRIPTORS)
        descriptors_start();
}

/* Whether memtrace can stop the process by ptrace, so that the guard need not wait for it. */
bool link_has_stops(void) {
    return guard.writer.ring && LOAD(guard.writer.ring->includers) == 1;
}

/* For --gdb: stops this thread as BPF would. Untraced, the signal is ignored. */
void link_hold_for_debugger(void) {
    if (!(link_text[LINK_BYTES - 1] & HOLDS_ERRORS) || !link_has_stops())
        return;
    siginfo_t info = {.si_signo = SIGURG, .si_code = SI_KERNEL};
    u64 urgent = 1ull << (SIGURG - 1), mask;
    system_call(__NR_prctl, PR_SET_PTRACER, guard.writer.options.reader, 0, 0);
    system_call(__NR_rt_sigprocmask, SIG_UNBLOCK, (long)&urgent, (long)&mask, sizeof mask);
    system_call(__NR_rt_tgsigqueueinfo, guard.pid, thread.id, SIGURG, (long)&info);
    system_call(__NR_rt_sigprocmask, SIG_SETMASK, (long)&mask, 0, sizeof mask);
}

void link_note(u8 kind, u64 first, u64 second, const void *payload, u64 bytes, bool wait) {
    if (uninit.board)
        uninit_note(kind, first, second, payload, bytes);
    if (!guard.writer.ring)
        return;
    struct call call;
    call_begin(&call, NULL, ENTRY_NONE);
    if (kind < NOTE_OWN)
        writer_event(&guard.writer, call.lane, kind, 0, 0, 0, 0);
    else
        writer_note(&guard.writer, call.lane, kind, first, second, payload, bytes);
    if (wait)
        writer_await(&guard.writer, call.lane, 0);
    call_end(&call);
}
