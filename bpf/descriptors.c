/* Runs as every system call on the machine returns, and reports those of traced processes that
 * open or close a descriptor. Python has the twins in capture/probes/descriptors.py. */
#include "thread.h"

INLINE void read_program(void *to, u32 size, u64 address) {
    bpf_probe_read_user(to, size, (void *)address);
}

#include "descriptors.h"

enum { SCOPE = 32, SLOTS_BY_PID };
enum { MOST_NAMESPACES = 32, FILTER_BYTES = 1 << 16 };

/* One message carries at most 253 descriptors. Any beyond these steps are found in /proc. */
enum { STEPS_TO_FIRST_NUMBER = 64, STEPS_AFTER_IT = 260 };

struct scope {
    u64 namespace_count; /* 0 if memtrace has the kernel's own pids */
    struct {
        u64 device, inode;
    } namespaces[MOST_NAMESPACES];
    u8 filter[FILTER_BYTES]; /* by a pid's low bits: 0 spares a look into the hash map */
};

struct pid_key {
    u32 pid, namespace;
};

/* The kernel tells a process's pid only in the first namespace and in the innermost. */
INLINE int may_be_traced(struct pid_key *key) {
    struct scope *scope = element(MAP(SCOPE), 0);
    if (!scope)
        return 0;
    *key = (struct pid_key){bpf_get_current_pid_tgid() >> 32};
    if (scope->namespace_count) {
        struct bpf_pidns_info inner;
        for (u64 index = 0;; index++) {
            if (index >= MOST_NAMESPACES || index >= scope->namespace_count)
                return 0;
            key->namespace = index;
            if (!bpf_get_ns_current_pid_tgid(scope->namespaces[index].device,
                                             scope->namespaces[index].inode, &inner, sizeof inner))
                break;
        }
        key->pid = inner.tgid;
    }
    return scope->filter[key->pid % FILTER_BYTES];
}

/* A short cut for most of a server's calls: reading, writing, waiting and locking. */
INLINE int is_routine(u64 call) {
    return call == CALL_READ || call == CALL_WRITE || call == CALL_WRITEV || call == CALL_SENDTO ||
           call == CALL_RECVFROM || call == CALL_FUTEX || call == CALL_EPOLL_WAIT ||
           call == CALL_EPOLL_CTL || call == CALL_EPOLL_PWAIT;
}

/* The kernel's pt_regs from r10 on. */
struct call_registers {
    u64 fourth, sixth, fifth, result, scratch, third, second, first, call, ip, cs, flags, sp;
};

INLINE void report_openings(struct slot *slot, struct event *event, struct change *change,
                            struct frame *frame) {
    long number = change->first;
    for (int step = 0; number == NO_NUMBER_YET && step < STEPS_TO_FIRST_NUMBER; step++)
        number = next_number(change);
    if (number < 0)
        return;
    event->address = number;
    struct thread *thread = this_thread(bpf_get_current_pid_tgid());
    if (thread) {
        thread->walker.stack.frame = *frame;
        thread->walker.stack.head.slot = event->detail;
        event->stack = identify_stack(slot, &thread->walker);
    }
    send_event(slot, event);
    for (int step = 0; step < STEPS_AFTER_IT; step++) {
        if ((number = next_number(change)) == NO_NUMBER_LEFT)
            return;
        event->address = number;
        if (number >= 0)
            send_event(slot, event);
    }
}

int on_call_return(struct bpf_raw_tracepoint_args *tracepoint) {
    struct pid_key key;
    if (!may_be_traced(&key))
        return 0;
    char *saved = (char *)tracepoint->args[0];
    u64 call;
    bpf_probe_read_kernel(&call, sizeof call, saved + __builtin_offsetof(struct pt_regs, orig_ax));
    u32 *number = is_routine(call) ? 0 : bpf_map_lookup_elem(MAP(SLOTS_BY_PID), &key);
    struct slot *slot = number ? element(MAP(SLOTS), *number) : 0;
    if (!slot)
        return 0;
    struct call_registers registers;
    bpf_probe_read_kernel(&registers, sizeof registers,
                          saved + __builtin_offsetof(struct pt_regs, r10));
    const u64 arguments[] = {registers.first, registers.second, registers.third, registers.fourth};

    /* After a system call, the keeper cannot tell a hold from a signal that the program awaits. */
    if (registers.call == CALL_RT_SIGACTION && (u32)arguments[0] == SIGNAL_HOLD && arguments[1])
        slot->flags &= ~SLOT_PATIENT;

    struct change change;
    u64 ids = bpf_get_current_pid_tgid();
    struct event event = {.thread = ids, .family = FAMILY_DESCRIPTOR, .detail = *number};
    event.kind = describe_change(&change, registers.call, arguments, tracepoint->args[1],
                                 ids >> 32 == (u32)ids);
    if (event.kind == DESCRIPTOR_CLOSED) {
        event.address = change.first, event.size = change.last;
        send_event(slot, &event);
    } else if (event.kind != DESCRIPTOR_UNCHANGED) {
        struct frame frame = {.ip = registers.ip, .sp = registers.sp};
        bpf_probe_read_kernel(&frame.bp, sizeof frame.bp,
                              saved + __builtin_offsetof(struct pt_regs, bp));
        report_openings(slot, &event, &change, &frame);
    }
    return 0;
}
