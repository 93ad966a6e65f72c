/* Offsets that the assembly shares with gate.h, which checks them. */
#ifndef MEMTRACE_GATE_LAYOUT_H
#define MEMTRACE_GATE_LAYOUT_H

#define HOOK_ENTER 0
#define HOOK_THREADS 8
#define HOOK_FILTER 16
#define HOOK_BORROWED_RETURN 32
#define HOOK_FRAME_BYTES 40
#define HOOK_SLOTS 48
#define HOOK_BYTES 64

#define CALL_RSI 48
#define CALL_RDI 56
#define CALL_R11 64
#define CALL_HOOK 72
#define CALL_NEXT 80
#define CALL_SIZE 88
#define CALL_ADDRESS 96
#define CALL_SAVED 128
#define CALL_BYTES 176 /* up to the return address */

#define GO_ON 0   /* jump to `next` */
#define GO_WRAP 1 /* call `next`, and then gate_after */
#define GO_MARK 2 /* pass through a marker on the way */

#define THREAD_COUNTDOWN 0
#define THREAD_LAST_SP 8
#define THREAD_MISSED 16
#define THREAD_SHIFT 7
#define THREAD_BITS 13
#define THREAD_SPREAD 0x61c88647

#define FILTER_GRAIN_BITS 8
#define FILTER_BITS 18

#endif
