"""Unwind rules for addresses in a running image."""

from memtrace.binary.unwind import RuleKind, rule_at
from memtrace.capture.image import Image


def rule_for(image: Image, return_address: int) -> int:
    elf, address = image.locate(return_address)
    return rule_at(elf, address) if elf else RuleKind.GUESS
