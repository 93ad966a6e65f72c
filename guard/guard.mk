# The guard library: every C file in guard/, and the header that programs may include.
GUARD_LIBRARY := $(NATIVE)/libmemtrace_guard.so
TARGETS += $(GUARD_LIBRARY) $(NATIVE)/include/memtrace.h

# -fexceptions: operator new throws through these frames. -z now: lazy binding would spill
# registers, and so pointers to blocks, onto the program's stack. A tail call would give up the
# frame from which a stack walk starts.
GUARD_FLAGS := -std=gnu11 -D_GNU_SOURCE -O2 -g -flto -flto-partition=one -fPIC -shared -fvisibility=hidden \
	-ftls-model=initial-exec -fexceptions -fno-strict-aliasing -fno-plt -fno-optimize-sibling-calls \
	-fno-tree-loop-distribute-patterns -fno-builtin-malloc -fno-builtin-calloc \
	-Wl,-Bsymbolic-functions,-z,now,-z,nodelete,-z,defs,-soname,$(notdir $(GUARD_LIBRARY))

# Built beside and renamed, since running programs may have the old file mapped.
$(GUARD_LIBRARY): $(wildcard guard/*.[ch] guard/*.mk guard/include/*.h guard/recorder/*.h bpf/*.h)
	@mkdir -p $(@D)
	$(CC) $(GUARD_FLAGS) $(WARNINGS) $(filter %.c,$^) -o $@.$$$$ && mv $@.$$$$ $@

$(NATIVE)/include/memtrace.h: guard/include/memtrace.h
	install -D -m 644 $< $@
