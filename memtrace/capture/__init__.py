"""Sources of events: probes, guard and gate."""
