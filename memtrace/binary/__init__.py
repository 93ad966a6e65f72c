"""Program files: ELF, unwind rules, symbols and instructions."""
