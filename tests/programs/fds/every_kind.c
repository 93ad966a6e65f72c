/* Leaves open a descriptor from each kind of call. A mark gives how many, and a regular expression
 * for the path of each. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <unistd.h>

void *volatile kept[4];

static void files(void) {
    char name[] = "temporary-XXXXXX";
    creat("created", 0600);               // 1 /.*/created
    open("created", O_RDONLY);            // 1 /.*/created
    openat(AT_FDCWD, ".", O_PATH);        // 1 /.*
    syscall(SYS_open, "/dev/zero", 0);    // 1 /dev/zero
    mkstemp(name);                        // 1 /.*/temporary-\w+
    kept[0] = fopen("created", "r");      // 1 /.*/created
    kept[1] = opendir("/dev");            // 1 /dev
    kept[2] = tmpfile();                  // 1 /tmp/.* \(deleted\)
    kept[3] = fopen("/dev/null", "r");    /* loses its descriptor on the next line */
    freopen("/dev/zero", "r", kept[3]);   // 1 /dev/zero
    creat("odd\xff\n name", 0600);        // 1 /.*/odd\\xff\n name
    int null = open("/dev/null", O_RDWR); /* closed below */
    dup(null);                            // 1 /dev/null
    dup2(null, 200);                      // 1 /dev/null
    dup3(null, 201, O_CLOEXEC);           // 1 /dev/null
    fcntl(null, F_DUPFD_CLOEXEC, 300);    // 1 /dev/null
    fcntl(null, F_GETFL);
    dup2(200, 200);
    close_range(200, 201, CLOSE_RANGE_CLOEXEC);
    close(null);
}

static void sockets(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0); // 1 tcp 127.0.0.1:\d+
    bind(listener, (void *)&address, sizeof address);
    listen(listener, 4);
    getsockname(listener, (void *)&address, &(socklen_t){sizeof address});
    int client = socket(AF_INET, SOCK_STREAM, 0); // 1 tcp 127.0.0.1:\d+ -> 127.0.0.1:\d+
    connect(client, (void *)&address, sizeof address);
    accept(listener, NULL, NULL);   // 1 tcp 127.0.0.1:\d+ -> 127.0.0.1:\d+
    socket(AF_INET, SOCK_DGRAM, 0); // 1 udp socket:\[\d+\]
    struct sockaddr_un name = {AF_UNIX, "door"};
    listener = socket(AF_UNIX, SOCK_STREAM, 0); // 1 unix door
    bind(listener, (void *)&name, sizeof name);
    listen(listener, 4);
    client = socket(AF_UNIX, SOCK_STREAM, 0); // 1 unix -> door
    connect(client, (void *)&name, sizeof name);
    accept4(listener, NULL, NULL, SOCK_CLOEXEC); // 1 unix door
}

enum { MOST_IN_A_MESSAGE = 253 };

static void send_null(int socket, int count) {
    _Alignas(8) char control[CMSG_SPACE(MOST_IN_A_MESSAGE * sizeof(int))] = "";
    struct cmsghdr *header = (void *)control;
    *header = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    int null = open("/dev/null", O_RDONLY);
    for (int index = 0; index < count; index++)
        memcpy(CMSG_DATA(header) + index * sizeof null, &null, sizeof null);
    sendmsg(socket, &(struct msghdr){.msg_control = control, .msg_controllen = header->cmsg_len},
            0);
    close(null);
}

static void messages(void) {
    int ends[2];
    socketpair(AF_UNIX, SOCK_DGRAM, 0, ends); // 2 unix socket:\[\d+\]
    setsockopt(ends[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    static _Alignas(8) char control[4][2048];
    struct mmsghdr inbox[4];
    for (int index = 0; index < 4; index++) {
        inbox[index].msg_hdr =
            (struct msghdr){.msg_control = control[index], .msg_controllen = 2048};
        send_null(ends[0], index ? index - 1 : MOST_IN_A_MESSAGE);
    }
    recvmsg(ends[1], &inbox[0].msg_hdr, 0);   // 253 /dev/null
    recvmmsg(ends[1], inbox + 1, 3, 0, NULL); // 3 /dev/null
}

static void others(void) {
    int ends[2];
    sigset_t signals;
    sigemptyset(&signals);
    pipe(ends);                                   // 2 pipe:\[\d+\]
    pipe2(ends, O_CLOEXEC);                       // 2 pipe:\[\d+\]
    kept[3] = popen("exit", "r");                 // 1 pipe:\[\d+\]
    openpty(ends, ends + 1, NULL, NULL, NULL);    // 2 /dev/pt.*
    eventfd(0, 0);                                // 1 anon_inode:\[eventfd\]
    epoll_create1(0);                             // 1 anon_inode:\[eventpoll\]
    timerfd_create(CLOCK_MONOTONIC, 0);           // 1 anon_inode:\[timerfd\]
    inotify_init();                               // 1 anon_inode:inotify
    memfd_create("scratch", 0);                   // 1 /memfd:scratch \(deleted\)
    syscall(SYS_pidfd_open, getpid(), 0);         // 1 .*pidfd.*
    int signals_file = signalfd(-1, &signals, 0); // 1 anon_inode:\[signalfd\]
    signalfd(signals_file, &signals, 0);
}

int main(void) {
    files();
    sockets();
    messages();
    others();
}
