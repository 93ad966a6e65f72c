/* The way through the gate's C code. Every register survives it: a compiler that sees both an
 * allocator and its caller may rely on more of them than the ABI promises. */
#include "layout.h"

/* A field of struct call, while rsp points at the return address. It is then in the red zone. */
#define BELOW(field) (field - CALL_BYTES)(%rsp)
#define FRAME_POINTER (CALL_BYTES - 8)

.macro for_scratch action
    .set place, 0
    .irp register, r10, rax, r9, r8, rcx, rdx, rsi, rdi
        \action %\register
        .set place, place + 8
    .endr
.endm

.macro save register
    mov \register, place(%rsp)
.endm

.macro load register
    mov place(%rsp), \register
.endm

/* A copy of a block's address that stays behind on the stack could hide a leak. */
.macro take register
    load \register
    movq $0, place(%rsp)
.endm

.macro load_scratch
    for_scratch load
    mov CALL_R11(%rsp), %r11
.endm

/* These keep the flags. The hook is in r11. */
.macro save_in_slot number, register
    movzbl HOOK_SLOTS + \number(%r11), %eax
    mov \register, CALL_SAVED(%rsp, %rax, 8)
.endm

.macro load_from_slot number, register
    movzbl HOOK_SLOTS + \number(%r11), %eax
    mov CALL_SAVED(%rsp, %rax, 8), \register
.endm

.text
.globl gate_enter, gate_allocated, gate_freed

/* A stub jumps here with its hook in r11, and the caller's r11 in its place in the frame. */
.balign 64
gate_enter:
    sub $CALL_BYTES, %rsp
    for_scratch save
    mov %r11, CALL_HOOK(%rsp)
    save_in_slot 1, %rbp
    mov %rsp, %rdi
    call gate_before
    cmp $GO_WRAP, %eax
    je wrap
    load_scratch
    lea CALL_BYTES(%rsp), %rsp
    ja mark_freed
    jmp *BELOW(CALL_NEXT)

wrap:
    mov CALL_HOOK(%rsp), %r11
    lea FRAME_POINTER(%rsp), %rbp
    cmpq $0, HOOK_BORROWED_RETURN(%r11)
    jne borrow
    load_scratch
    lea CALL_HOOK(%rsp), %rsp
    call *CALL_NEXT - FRAME_POINTER(%rbp)
    lea -FRAME_POINTER(%rbp), %rsp
returned:
    for_scratch save
    mov %r11, CALL_R11(%rsp)
    mov %rsp, %rdi
    call gate_after
    cmp $GO_MARK, %eax
    mov CALL_HOOK(%rsp), %r11
    load_from_slot 1, %rbp
    je mark_allocated
    for_scratch take
    mov CALL_R11(%rsp), %r11
    movq $0, CALL_ADDRESS(%rsp)
    add $CALL_BYTES, %rsp
    ret

/* No unwinder knows the gate, so an exception could not pass its frame. A function that can throw
 * therefore returns to a `call *%rbx` somewhere in a loaded library, and the frame is laid out as
 * that library's unwind table says for that place. */
borrow:
    save_in_slot 0, %rbx
    save_in_slot 2, %r12
    save_in_slot 3, %r13
    save_in_slot 4, %r14
    save_in_slot 5, %r15
    mov %r11, %rbx
    load_scratch
    lea CALL_HOOK(%rsp), %rsp
    sub HOOK_FRAME_BYTES(%rbx), %rsp
    push HOOK_BORROWED_RETURN(%rbx)
    lea borrowed_returned(%rip), %rbx
    jmp *CALL_NEXT - FRAME_POINTER(%rbp)
borrowed_returned:
    lea -FRAME_POINTER(%rbp), %rsp
    mov CALL_HOOK(%rsp), %rbx
    movzbl HOOK_SLOTS(%rbx), %ebx
    mov CALL_SAVED(%rsp, %rbx, 8), %rbx
    jmp returned

/* The markers, which eBPF probes. They are entered as if the allocator's caller had called them,
 * and begin with an instruction that the kernel emulates. */
.macro marker name
    mov BELOW(CALL_ADDRESS), %rdi
    mov BELOW(CALL_SIZE), %rsi
\name:
    nop
    mov BELOW(CALL_RDI), %rdi
    mov BELOW(CALL_RSI), %rsi
.endm

mark_allocated:
    load_scratch
    add $CALL_BYTES, %rsp
    marker gate_allocated
    movq $0, BELOW(CALL_ADDRESS)
    ret

mark_freed:
    marker gate_freed
    jmp *BELOW(CALL_NEXT)

.section .note.GNU-stack, "", @progbits
