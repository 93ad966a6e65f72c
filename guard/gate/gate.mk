GATES := $(NATIVE)/gate-sampler.elf $(NATIVE)/gate-recorder.elf
TARGETS += $(GATES)

# The distribution's CFLAGS stay out: this code runs where there is no libc.
$(GATES): $(NATIVE)/gate-%.elf: guard/gate/%.c $(wildcard guard/gate/*.[hS] guard/recorder/*.h) \
		guard/gate/gate.ld guard/gate/gate.mk bpf/event.h bpf/walk.h
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(WARNINGS) -fpie -ffreestanding -mgeneral-regs-only -fno-stack-protector \
		-fcf-protection=none -fno-asynchronous-unwind-tables -fno-jump-tables -fno-common \
		-nostdlib -static -no-pie -Wl,-T,guard/gate/gate.ld,--build-id=none,-e,0 \
		-o $@ $< guard/gate/entry.S guard/gate/stubs.S
