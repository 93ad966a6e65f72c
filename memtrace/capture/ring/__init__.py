"""The reader's side of the ring that code inside the target writes (guard/recorder)."""
