"""Events from eBPF uprobes on the allocator."""
