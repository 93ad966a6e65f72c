"""Joins a source, the traced processes and the analyses into a report."""
