/* Code that memtrace copies out of the gate, and that never runs in place. */
#include "layout.h"

.section .templates, "a"

/* A stub is the fast path of one patched function: its hook, the way into the gate, and then the
 * entry. Where a template ends, memtrace appends the function's moved prologue. */
.macro stub name
    .globl \name, \name\()_entry
\name:
0:  .skip HOOK_BYTES
1:  add %rsi, THREAD_COUNTDOWN(%rax) /* the gate counts again */
    jmp 3f
2:  add %rdi, THREAD_COUNTDOWN(%rax)
3:  mov -8(%rsp), %rax
4:  mov %r11, CALL_R11 - CALL_BYTES(%rsp)
    lea 0b(%rip), %r11
    jmp *HOOK_ENTER(%r11)
    .org \name + 2 * HOOK_BYTES, 0xcc
\name\()_entry:
.endm

.macro end name
    .size \name, . - \name
.endm

.macro find_home_slot
    imul $THREAD_SPREAD, %fs:0, %eax
    shr $32 - THREAD_BITS, %eax
    shl $THREAD_SHIFT, %eax
    add 0b + HOOK_THREADS(%rip), %rax
.endm

.macro count_down size, undo
    find_home_slot
    mov %rsp, THREAD_LAST_SP(%rax)
    sub \size, THREAD_COUNTDOWN(%rax)
    jbe \undo
.endm

.macro check_filter
    mov %edi, %eax
    shr $FILTER_GRAIN_BITS - 2, %eax
    and $(4 << FILTER_BITS) - 4, %eax
    add 0b + HOOK_FILTER(%rip), %rax
    cmpl $0, (%rax)
    jne 3b
.endm

stub stub_malloc
    mov %rax, -8(%rsp)
    count_down %rdi, 2b
    mov -8(%rsp), %rax
end stub_malloc

stub stub_calloc
    mov %rax, -8(%rsp)
    mov %rsi, -16(%rsp)
    find_home_slot
    mov %rsp, THREAD_LAST_SP(%rax)
    imul %rdi, %rsi
    cmp %rsi, THREAD_COUNTDOWN(%rax)
    jbe 5f
    sub %rsi, THREAD_COUNTDOWN(%rax)
5:  mov -16(%rsp), %rsi
    jbe 3b
    mov -8(%rsp), %rax
end stub_calloc

stub stub_realloc
    mov %rax, -8(%rsp)
    check_filter
    count_down %rsi, 1b
    mov -8(%rsp), %rax
end stub_realloc

stub stub_free
    mov %rax, -8(%rsp)
    check_filter
    mov -8(%rsp), %rax
end stub_free

stub stub_always
    jmp 4b
end stub_always

/* For the recorder, the "filter" is the one word that says whether it is on. */
stub stub_record
    mov %rax, -8(%rsp)
    mov 0b + HOOK_FILTER(%rip), %rax
    cmpl $0, (%rax)
    jne 3b
    find_home_slot
    incq THREAD_MISSED(%rax)
    mov -8(%rsp), %rax
end stub_record

/* memtrace makes its system calls in the target through this. Should it die, the thread closes the
 * descriptor in ebx, takes back its signal mask and registers from the stack, and goes on. Nothing
 * here changes the flags. */
.globl remote, remote_open, remote_call, remote_finish
remote:
remote_open:
    syscall
    mov %eax, %ebx
    jmp remote_finish
remote_call:
    syscall
remote_finish:
    mov %ebx, %edi
    mov $3, %eax /* close */
    syscall
    mov $14, %eax /* rt_sigprocmask */
    mov $2, %edi  /* SIG_SETMASK */
    mov %rsp, %rsi
    mov $0, %edx
    mov $8, %r10d
    syscall
    .irp register, rax, rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11
        pop %\register
    .endr
    ret $128 + 64 /* the red zone, and room for a name */
end remote

.section .note.GNU-stack, "", @progbits
