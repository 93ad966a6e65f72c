"""Speed and size, measured beside peers in one run. A module's `measure()` yields its rows."""
