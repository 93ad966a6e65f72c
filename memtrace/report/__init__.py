"""The saved report, and a module per format that reads nothing else."""
