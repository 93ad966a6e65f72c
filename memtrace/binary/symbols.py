"""Names, files and lines for code addresses."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from memtrace.binary.debug_files import DebugFiles
from memtrace.binary.demangle import demangle_all, is_mangled, without_clone_suffix
from memtrace.binary.dwarf import Location
from memtrace.binary.elf import ElfFile
from memtrace.binary.locations import locate
from memtrace.report.model import Frame

_NOWHERE: Location = None, None, None, None
_Place = tuple[str | None, str | None, int | None]  # a symbol, a file and a line


class Symbolizer:
    def __init__(self, debug_roots: Sequence[str] = ()) -> None:
        """`debug_roots` are searched for separate debug files before /usr/lib/debug."""
        self._files = DebugFiles(debug_roots)
        self._known: WeakKeyDictionary[ElfFile, dict[int, tuple[Frame, ...]]] = WeakKeyDictionary()

    def frames(self, elf: ElfFile, addresses: Sequence[int]) -> list[tuple[Frame, ...]]:
        """For each address its frames, the innermost inlined call first.

        A call with new addresses reads the debug file anew, so pass all of them at once.
        """
        known = self._known.setdefault(elf, {})
        if missing := set(addresses) - known.keys():
            known |= self._look_up(elf, missing)
        return [known[address] for address in addresses]

    def _look_up(self, elf: ElfFile, addresses: set[int]) -> dict[int, tuple[Frame, ...]]:
        debug = self._files.find(elf)
        code = set() if elf.was_overwritten() else set(filter(elf.is_code, addresses))
        locations = locate(debug, self._files, code)
        places = {at: _places(elf, debug, at, locations.get(at) or [_NOWHERE]) for at in code}
        readable = demangle_all(name for each in places.values() for name, _, _ in each if name)
        return {
            address: tuple(
                Frame(
                    function=readable.get(symbol or "", symbol),
                    file=file,
                    line=line,
                    module=elf.path,
                    offset=address,
                    symbol=symbol if symbol in readable else None,
                    inlined=depth < len(each),
                )
                for depth, (symbol, file, line) in enumerate(each, 1)
            )
            for address in addresses
            for each in [places.get(address, [(None, None, None)])]
        }


def _places(elf: ElfFile, debug: ElfFile, address: int, locations: list[Location]) -> list[_Place]:
    *inlined, (linkage, name, file, line) = locations
    places = [(_inlined_name(each[0], each[1]), each[2], each[3]) for each in inlined]
    if exported := elf.dynamic_symbols.at(address):
        outermost: str | None = exported.name  # strdup, where the source has __GI___strdup
    elif linkage and is_mangled(linkage):
        outermost = linkage
    else:
        # GCC records no linkage name for a static C++ function.
        symbol = elf.static_symbols.at(address) or debug.static_symbols.at(address)
        outermost = symbol.name if symbol and (is_mangled(symbol.name) or not name) else name
    return [*places, (without_clone_suffix(outermost) if outermost else None, file, line)]


def _inlined_name(linkage: str | None, name: str | None) -> str | None:
    return linkage if linkage and is_mangled(linkage) else name or linkage
