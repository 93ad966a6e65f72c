/* usage: sandbox ptrace|markers CMD...
 * Runs CMD where ptrace is forbidden, or where the kernel seems to have no guard markers. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

int main(int argc, char **argv) {
    int markers = !strcmp(argv[1], "markers");
    struct sock_filter steps[] = {
        LOAD(nr),
        BPF_JUMP(BPF_JMP | BPF_JEQ, markers ? SYS_madvise : SYS_ptrace, 0, 3),
        LOAD(args[2]),
        BPF_JUMP(BPF_JMP | BPF_JGE, markers ? 102 : 0, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | (markers ? EINVAL : EPERM)),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        return 1;
    return execvp(argv[2], argv + 2);
}
