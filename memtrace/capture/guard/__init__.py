"""The guard library (guard/) as a source of events."""
