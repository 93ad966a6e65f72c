# Prometheus rules for the metrics that `memtrace sample --listen` serves.
groups:
  - name: memtrace
    rules:
      - alert: HeapLeak
        expr: memtrace_finding_bytes{kind="leak"} > 10 * 1024 * 1024
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $value | humanize1024 }}B"
          description: "Allocated at {{ $labels.site }}"

      # A large cache also grows while it warms up. Set `for` to longer than that takes.
      - alert: HeapGrowth
        expr: memtrace_finding_bytes{kind="growth"} > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanize1024 }}B at a growing site"
          description: "Allocated at {{ $labels.site }}"

      - alert: GrowthOutsideTheHeap
        expr: >
          memtrace_process_growth_bytes_per_second - 2 * memtrace_explained_growth_bytes_per_second
          > 50 * 1024 * 1024 / 3600
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} grows, and no allocation site explains it"
