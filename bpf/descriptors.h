/* What each system call does to the table of descriptors, for BPF and for the guard.
 * Before including this, define
 *     static void read_program(void *to, u32 size, u64 address)
 * which gives zeros for memory that cannot be read. */
#ifndef MEMTRACE_DESCRIPTORS_H
#define MEMTRACE_DESCRIPTORS_H

#include "event.h"

#define CHANGE_INLINE static inline __attribute__((always_inline))

/* The kinds of event in FAMILY_DESCRIPTOR, all written after the call. `address` is the number.
 * memtrace/analysis/descriptors.py has their twin. */
enum descriptor_event {
    DESCRIPTOR_UNCHANGED,
    DESCRIPTOR_OPENED,
    DESCRIPTOR_CLOSED,   /* every number from `address` to `size` */
    DESCRIPTOR_REPLACED, /* closed if it was open, and opened, in one step */
    DESCRIPTOR_INHERITED,
    DESCRIPTOR_UNSHARED, /* this thread has a table of its own from now on */
};

/* x86-64's numbers. BPF is compiled without the kernel's headers. */
enum system_call {
    CALL_READ = 0,
    CALL_WRITE = 1,
    CALL_OPEN = 2,
    CALL_CLOSE = 3,
    CALL_RT_SIGACTION = 13,
    CALL_IOCTL = 16,
    CALL_WRITEV = 20,
    CALL_PIPE = 22,
    CALL_DUP = 32,
    CALL_DUP2 = 33,
    CALL_SOCKET = 41,
    CALL_ACCEPT = 43,
    CALL_SENDTO = 44,
    CALL_RECVFROM = 45,
    CALL_RECVMSG = 47,
    CALL_SOCKETPAIR = 53,
    CALL_CLONE = 56,
    CALL_FCNTL = 72,
    CALL_CREAT = 85,
    CALL_FUTEX = 202,
    CALL_EPOLL_CREATE = 213,
    CALL_EPOLL_WAIT = 232,
    CALL_EPOLL_CTL = 233,
    CALL_MQ_OPEN = 240,
    CALL_INOTIFY_INIT = 253,
    CALL_OPENAT = 257,
    CALL_UNSHARE = 272,
    CALL_EPOLL_PWAIT = 281,
    CALL_SIGNALFD = 282,
    CALL_TIMERFD_CREATE = 283,
    CALL_EVENTFD = 284,
    CALL_ACCEPT4 = 288,
    CALL_SIGNALFD4 = 289,
    CALL_EVENTFD2 = 290,
    CALL_EPOLL_CREATE1 = 291,
    CALL_DUP3 = 292,
    CALL_PIPE2 = 293,
    CALL_INOTIFY_INIT1 = 294,
    CALL_PERF_EVENT_OPEN = 298,
    CALL_RECVMMSG = 299,
    CALL_FANOTIFY_INIT = 300,
    CALL_OPEN_BY_HANDLE_AT = 304,
    CALL_SECCOMP = 317,
    CALL_MEMFD_CREATE = 319,
    CALL_BPF = 321,
    CALL_USERFAULTFD = 323,
    CALL_IO_URING_SETUP = 425,
    CALL_OPEN_TREE = 428,
    CALL_FSOPEN = 430,
    CALL_FSMOUNT = 432,
    CALL_FSPICK = 433,
    CALL_PIDFD_OPEN = 434,
    CALL_CLONE3 = 435,
    CALL_CLOSE_RANGE = 436,
    CALL_OPENAT2 = 437,
    CALL_PIDFD_GETFD = 438,
    CALL_LANDLOCK_CREATE_RULESET = 444,
    CALL_MEMFD_SECRET = 447,
    CALL_OPEN_TREE_ATTR = 467,
};

enum {
    ERROR_NOT_OPEN = -9,
    FCNTL_DUPLICATES = 0,
    FCNTL_DUPLICATES_CLOEXEC = 1030,
    IOCTL_TERMINAL_PEER = 0x5441,
    IOCTL_USER_NAMESPACE = 0xb701,
    IOCTL_PARENT_NAMESPACE = 0xb702,
    IOCTL_KVM_MACHINE = 0xae01,
    IOCTL_KVM_PROCESSOR = 0xae41,
    CLONE_GIVES_PIDFD = 0x1000,
    UNSHARES_TABLE = 0x400,
    RANGE_UNSHARES_TABLE = 2,
    RANGE_IS_ONLY_MARKED = 4,
    SECCOMP_GIVES_LISTENER = 8,
    RING_IS_ONLY_REGISTERED = 1 << 15,
    MESSAGE_BYTES = 64, /* struct mmsghdr */
    MESSAGE_CONTROL_AT = 32,
    CONTROL_OF_SOCKET = 1,
    CONTROL_RIGHTS = 1,
    CONTROL_PIDFD = 4,
};

/* A bit for each command of bpf() that returns a descriptor. */
#define BPF_COMMANDS_THAT_OPEN 0x13500e60a1ull

struct extent {
    u64 start, end;
};

/* The numbers that a call affects: `first` to `last`, or those that it wrote to memory. */
struct change {
    long first, last;
    struct extent numbers, control, messages;
};

enum { NO_NUMBER_YET = -1, NO_NUMBER_LEFT = -2 };

CHANGE_INLINE int returns_descriptor(u64 call, const u64 *arguments) {
    u32 first = arguments[0], second = arguments[1], flags = 0;
    switch (call) {
    case CALL_OPEN:
    case CALL_OPENAT:
    case CALL_OPENAT2:
    case CALL_OPEN_BY_HANDLE_AT:
    case CALL_CREAT:
    case CALL_DUP:
    case CALL_SOCKET:
    case CALL_ACCEPT:
    case CALL_ACCEPT4:
    case CALL_EPOLL_CREATE:
    case CALL_EPOLL_CREATE1:
    case CALL_EVENTFD:
    case CALL_EVENTFD2:
    case CALL_TIMERFD_CREATE:
    case CALL_INOTIFY_INIT:
    case CALL_INOTIFY_INIT1:
    case CALL_FANOTIFY_INIT:
    case CALL_MEMFD_CREATE:
    case CALL_MEMFD_SECRET:
    case CALL_MQ_OPEN:
    case CALL_PERF_EVENT_OPEN:
    case CALL_USERFAULTFD:
    case CALL_PIDFD_OPEN:
    case CALL_PIDFD_GETFD:
    case CALL_OPEN_TREE:
    case CALL_OPEN_TREE_ATTR:
    case CALL_FSOPEN:
    case CALL_FSMOUNT:
    case CALL_FSPICK:
        return 1;
    case CALL_FCNTL:
        return second == FCNTL_DUPLICATES || second == FCNTL_DUPLICATES_CLOEXEC;
    case CALL_IOCTL:
        return second == IOCTL_TERMINAL_PEER || second == IOCTL_USER_NAMESPACE ||
               second == IOCTL_PARENT_NAMESPACE || second == IOCTL_KVM_MACHINE ||
               second == IOCTL_KVM_PROCESSOR;
    case CALL_SIGNALFD:
    case CALL_SIGNALFD4:
        return first == -1u;
    case CALL_BPF:
        return first < 64 && BPF_COMMANDS_THAT_OPEN >> first & 1;
    case CALL_SECCOMP:
        return second & SECCOMP_GIVES_LISTENER;
    case CALL_LANDLOCK_CREATE_RULESET:
        return !(u32)arguments[2];
    case CALL_IO_URING_SETUP:
        read_program(&flags, sizeof flags, arguments[1] + 8);
        return !(flags & RING_IS_ONLY_REGISTERED);
    default:
        return 0;
    }
}

CHANGE_INLINE enum descriptor_event opened_in(struct extent *extent, u64 address, u64 bytes) {
    *extent = (struct extent){address, address + bytes};
    return DESCRIPTOR_OPENED;
}

/* `result` is the kernel's: a negated error number on failure. */
CHANGE_INLINE enum descriptor_event describe_change(struct change *change, u64 call,
                                                    const u64 *arguments, long result,
                                                    int in_main_thread) {
    *change = (struct change){.first = NO_NUMBER_YET};
    if (call == CALL_CLOSE && result != ERROR_NOT_OPEN) { /* it closes even if it fails */
        change->first = change->last = (u32)arguments[0];
        return DESCRIPTOR_CLOSED;
    }
    if (result < 0)
        return DESCRIPTOR_UNCHANGED;
    if (!in_main_thread && ((call == CALL_UNSHARE && arguments[0] & UNSHARES_TABLE) ||
                            (call == CALL_CLOSE_RANGE && arguments[2] & RANGE_UNSHARES_TABLE))) {
        change->first = 0;
        return DESCRIPTOR_UNSHARED;
    }
    u64 clone_arguments[2];
    switch (call) {
    case CALL_CLOSE_RANGE:
        change->first = (u32)arguments[0], change->last = (u32)arguments[1];
        return arguments[2] & RANGE_IS_ONLY_MARKED ? DESCRIPTOR_UNCHANGED : DESCRIPTOR_CLOSED;
    case CALL_DUP2:
    case CALL_DUP3:
        change->first = result;
        return (u32)arguments[0] == result ? DESCRIPTOR_UNCHANGED : DESCRIPTOR_REPLACED;
    case CALL_PIPE:
    case CALL_PIPE2:
        return opened_in(&change->numbers, arguments[0], 2 * sizeof(int));
    case CALL_SOCKETPAIR:
        return opened_in(&change->numbers, arguments[3], 2 * sizeof(int));
    case CALL_RECVMSG:
        return opened_in(&change->messages, arguments[1], MESSAGE_BYTES);
    case CALL_RECVMMSG:
        return opened_in(&change->messages, arguments[1], result * MESSAGE_BYTES);
    case CALL_CLONE:
        if (!result || !(arguments[0] & CLONE_GIVES_PIDFD))
            return DESCRIPTOR_UNCHANGED;
        return opened_in(&change->numbers, arguments[2], sizeof(int));
    case CALL_CLONE3:
        read_program(clone_arguments, sizeof clone_arguments, arguments[0]);
        if (!result || !(clone_arguments[0] & CLONE_GIVES_PIDFD))
            return DESCRIPTOR_UNCHANGED;
        return opened_in(&change->numbers, clone_arguments[1], sizeof(int));
    default:
        change->first = result;
        return returns_descriptor(call, arguments) ? DESCRIPTOR_OPENED : DESCRIPTOR_UNCHANGED;
    }
}

/* One step through the messages, their control data and the numbers in it. It is no loop, since
 * BPF's verifier would follow every way through three nested ones. */
CHANGE_INLINE long next_number(struct change *change) {
    struct {
        u64 bytes;
        u32 level, type;
    } header;
    if (change->numbers.start + sizeof(int) <= change->numbers.end) {
        int number;
        read_program(&number, sizeof number, change->numbers.start);
        change->numbers.start += sizeof number;
        return number < 0 ? NO_NUMBER_YET : number;
    }
    if (change->control.start + sizeof header <= change->control.end) {
        u64 start = change->control.start;
        read_program(&header, sizeof header, start);
        if (header.bytes < sizeof header || header.bytes > change->control.end - start)
            return NO_NUMBER_LEFT;
        change->control.start += (header.bytes + 7) & -8;
        if (header.level == CONTROL_OF_SOCKET &&
            (header.type == CONTROL_RIGHTS || header.type == CONTROL_PIDFD))
            change->numbers = (struct extent){start + sizeof header, start + header.bytes};
        return NO_NUMBER_YET;
    }
    if (change->messages.start >= change->messages.end)
        return NO_NUMBER_LEFT;
    read_program(&change->control, sizeof change->control,
                 change->messages.start + MESSAGE_CONTROL_AT);
    change->control.end += change->control.start; /* it was a length */
    change->messages.start += MESSAGE_BYTES;
    return NO_NUMBER_YET;
}

#endif
