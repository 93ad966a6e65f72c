"""`memtrace sample`: watches processes for as long as it takes, and judges their sites."""
