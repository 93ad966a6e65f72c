"""A finding in plain words: what happened, where, and what to change."""

from collections.abc import Iterator

from memtrace.report import frames
from memtrace.report.kinds import KINDS
from memtrace.report.model import Finding, Holder, Report, Stack
from memtrace.report.wording import byte_range, clipped, counted, duration, size

_OPERATORS = {"_Znw": "new", "_Zna": "new[]", "_Zdl": "delete", "_Zda": "delete[]"}
_RELEASES = {"new": "delete", "new[]": "delete[]"}
_MOST_DESCRIPTORS = 3


def title(finding: Finding) -> str:
    return ("probable " if finding.probable else "") + KINDS[finding.kind].title


def heading(finding: Finding, directory: str) -> str:
    """In the form of a compiler's message, which editors can jump to."""
    frame = frames.headline(frames.main_stack(finding))
    if frame is None:
        return title(finding)
    function = f" in {frames.short_name(frame)}" if frame.function else ""
    return f"{frames.place(frame, directory)}: {title(finding)}{function}"


def process(finding: Finding) -> str:
    return f"{frames.base_name(finding.program)} pid {finding.pid}".lstrip()


def brief(finding: Finding, directory: str) -> str:
    return f"{heading(finding, directory)} ({process(finding)})"


def amount(kind: str, count: int, total: int) -> str:
    if kind == "fd-leak":
        return counted(count, "descriptor")
    if kind in ("leak", "indirect-leak", "growth", "still-reachable"):
        return f"{size(total)} in {counted(count, 'block')}"
    return counted(count, "time")


def sentence(finding: Finding) -> str:
    text = _what_happened(finding)
    text = text[0].upper() + text[1:]
    held = amount(finding.kind, finding.count, finding.bytes)
    return f"{text} ({held})." if finding.count > 1 and held.endswith("times") else f"{text}."


def _what_happened(finding: Finding) -> str:
    held = amount(finding.kind, finding.count, finding.bytes)
    one = finding.count == 1
    was = "was" if one else "were"
    block_size = finding.bytes if finding.block_size is None and one else finding.block_size
    block = "a block" if block_size is None else f"a block of {size(block_size)}"
    blocks = f"a block of {size(finding.bytes)}" if one else held
    accessed = "read" if finding.access == "read" else "wrote"
    at = "" if finding.offset is None else f", at offset {finding.offset}"
    match finding.kind:
        case "leak":
            lost = "it" if one else "them"
            return f"{blocks} {was} never freed, and the program has lost every pointer to {lost}"
        case "indirect-leak":
            return f"{blocks} can be reached only from other leaked blocks"
        case "still-reachable":
            return f"{blocks} {was} still allocated at exit"
        case "growth":
            return f"memory from this line keeps growing and now comes to about {held}"
        case "double-free":
            return f"{block} was freed a second time"
        case "invalid-free":
            return f"the program freed {_bad_pointer(finding, block)}"
        case "mismatched-free":
            maker = _call(finding.allocated_by) or "one allocator"
            return (
                f"{block} from {maker} was released with {_call(finding.released_by) or 'another'}"
            )
        case "overflow":
            return f"the program {accessed} past the end of {block}{at}"
        case "underflow":
            return f"the program {accessed} before the start of {block}{at}"
        case "use-after-free":
            return f"{block} was {accessed.replace('wrote', 'written to')} after it was freed{at}"
        case "uninitialized":
            part = finding.difference
            which = byte_range(part.start, part.end) if part else "some bytes"
            was, them = ("was", "it") if part and part.end - part.start == 1 else ("were", "them")
            block = block if finding.block_size else "a block"
            result = part.channel if part else "result"
            if result in ("stdout", "stderr", "exit status", "result"):
                result = f"the program's {result}"
            return f"{which} of {block} {was} never set, and {result} depends on {them}"
        case "fd-leak":
            path = f" ({finding.path})" if finding.path else ""
            return f"{held}{path} {was} opened and never closed"
        case "limit":
            return f"a request for {block} went over the limit"


def _bad_pointer(finding: Finding, block: str) -> str:
    match finding.region:
        case "stack":
            return "the address of a local variable, which is on the stack"
        case "global" if finding.note:
            return f"the address of the global variable {frames.shortened(finding.note)}"
        case "global":
            return "the address of a global variable or a constant"
        case "block":
            depth = f"{size(finding.offset)} " if finding.offset else ""
            return f"a pointer {depth}inside {block}, not its start"
    return "a pointer that no allocator returned"


def _call(symbol: str | None) -> str:
    return _OPERATORS.get((symbol or "")[:4], symbol or "")


def remedy(finding: Finding) -> str:
    maker = _call(finding.allocated_by)
    release = _RELEASES.get(maker, "free")
    if maker == "new" and finding.kind == "leak":  # the probes cannot tell it from new[]
        release = "delete (delete[] for an array)"
    allocated = finding.stacks.allocated
    library_call = frames.through(allocated, frames.headline(allocated))
    match finding.kind:
        case "leak" if "_shared" in library_call or "shared_ptr" in library_call:
            return "Look for shared_ptrs that point to each other, and make one of them a weak_ptr."
        case "leak" if library_call and maker in _RELEASES:
            return "Make sure that the object that owns this memory is destroyed."
        case "leak" if sum(each.count for each in finding.dependents) >= finding.count:
            return f"Release what the block points to, then the block itself, with {release}."
        case "leak" if maker in _RELEASES:
            return f"Call {release} when done with it, or use a smart pointer."
        case "mismatched-free" if maker:
            return f"Release memory from {maker} with {release}."
        case "invalid-free" if finding.region in ("stack", "global"):
            return "Do not free it: only memory from malloc or new is freed."
        case "invalid-free" if finding.region == "block":
            return "Keep the pointer that the allocator returned, and advance a copy of it."
        case "overflow" if finding.offset is not None and finding.offset == finding.block_size:
            return "Look for <= in a loop, a wrong sizeof, or no room for a string's final '\\0'."
    return KINDS[finding.kind].remedy


def labelled_stacks(finding: Finding) -> list[tuple[str, Stack]]:
    detected, freed, allocated = "noticed", "freed", "allocated"
    if finding.kind == "double-free":
        detected, freed = "freed again", "first freed"
    elif finding.kind in ("invalid-free", "mismatched-free"):
        detected = "freed"
    elif finding.kind == "fd-leak":
        allocated = "opened"
    elif finding.kind == "limit":
        detected = "requested"
    elif frames.caught_in_act(finding):
        detected = "read" if finding.access == "read" else "written"
    stacks = finding.stacks
    pairs = [(detected, stacks.detected), (freed, stacks.freed), (allocated, stacks.allocated)]
    if detected == "noticed":
        pairs.append(pairs.pop(0))
    return [(label, stack) for label, stack in pairs if stack]


def facts(finding: Finding, directory: str, verbose: bool = False) -> Iterator[str]:
    """What else is known, a line each."""
    if finding.note and finding.region != "global":
        yield finding.note
    if finding.probable:
        yield "This is not certain, so it does not change the exit status."
    if finding.holder:
        yield holder_chain(finding.holder, directory)
    if finding.growth_per_hour:
        rate = finding.growth_per_hour
        added = counted(round(rate), "descriptor") if finding.kind == "fd-leak" else size(rate)
        left = finding.seconds_to_limit
        limit = "" if left is None else f", and reaches the limit in {duration(left)}"
        yield f"grows by {added} an hour{limit}"
    if difference := finding.difference:
        yield f"{difference.channel} with one fill: {clipped(difference.first, 200)}"
        yield f"{difference.channel} with another:  {clipped(difference.second, 200)}"
    for each in finding.descriptors[: None if verbose else _MOST_DESCRIPTORS]:
        yield f"fd {each.number}: {each.path} (serial {each.serial}, at {duration(each.opened)})"
    if finding.contents:
        yield f"contents: {_contents(finding.contents)}"
    where = [] if finding.address is None else [f"address {finding.address:#x}"]
    where += [] if finding.thread is None else [f"thread {finding.thread}"]
    where += [] if finding.time is None else [f"at {duration(finding.time)}"]
    if where and (verbose or finding.thread not in (None, finding.pid)):
        yield ", ".join(where)


def holder_chain(holder: Holder, directory: str) -> str:
    root = {
        "global": (
            f"a global at {frames.base_name(holder.name)}"
            if holder.name.startswith("/")
            else f"the global {frames.shortened(holder.name)}"
        ),
        "stack": f"the stack of {holder.name}",
        "register": f"a register of {holder.name}",
        "memory": holder.name,
    }[holder.root]
    places = [frames.place(frame, directory) if frame else "elsewhere" for frame in holder.through]
    steps = [f"blocks from {place}" for place in dict.fromkeys(places)]
    return " -> ".join([f"held by {root}", *steps])


def _contents(digits: str) -> str:
    try:
        data = bytes.fromhex(digits)
    except ValueError:
        return digits
    text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in data)
    return f"{data.hex(' ')}  |{text}|"


def modules_without_lines(report: Report) -> list[str]:
    tops = (frames.headline(frames.main_stack(finding)) for finding in report.findings)
    modules = {frame.module: None for frame in tops if frame and frame.module and not frame.line}
    return list(modules)[:3]


def debug_advice(report: Report) -> Iterator[str]:
    for module in modules_without_lines(report):
        if package := report.debug_packages.get(module):
            step = f"install the debug package {package}"
        elif frames.is_system(module):
            step = "install its debug package, or set DEBUGINFOD_URLS"
        else:
            step = "build it with -g, and do not strip it"
        yield f"{frames.base_name(module)} has no source lines: {step}."
