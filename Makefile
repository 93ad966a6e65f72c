# Builds what runs in the kernel or the target into memtrace/native, which ships in the wheel.
NATIVE := memtrace/native
WARNINGS := -Wall -Wextra $(WERROR)

.DEFAULT_GOAL := all
TARGETS := $(addprefix $(NATIVE)/,$(shell find bpf -type f))
include $(wildcard guard/*.mk guard/*/*.mk)

all: $(TARGETS)

$(NATIVE)/bpf/%: bpf/%
	install -D -m 644 $< $@

.PHONY: all
