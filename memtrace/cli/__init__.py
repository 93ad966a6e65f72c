"""The command line: a module per command, with no logic of its own."""
