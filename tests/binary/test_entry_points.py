import pytest
from harness import build_text, execute, need

from memtrace.analysis.events import Family
from memtrace.binary.allocators import (
    Function,
    Role,
    find_allocators,
    is_sanitized,
    mapping_functions,
    parse_custom,
)
from memtrace.binary.elf import ElfFile
from memtrace.binary.placement import probe_site, return_sites
from memtrace.errors import MemtraceError

EMPTY = "int main(void) {}"


def library(name):
    return ElfFile.open(execute(need("gcc"), f"-print-file-name={name}").stdout.strip())


@pytest.mark.parametrize(
    ("file", "name", "entry_points"),
    [
        ("libc.so.6", "glibc", "aligned_alloc pvalloc"),
        ("../x86_64-linux-musl/libc.so", "musl", "aligned_alloc"),
        ("libjemalloc.so.2", "jemalloc", "mallocx sdallocx _Znam _ZdlPvm"),
        ("libtcmalloc_minimal.so.4", "tcmalloc", "tc_newarray tc_delete_sized"),
        ("libmimalloc.so", "mimalloc", "mi_heap_strdup mi_heap_zalloc_aligned mi_free_size"),
    ],
)
def test_known_allocators(file, name, entry_points):
    elf = library(file)
    (allocator,) = find_allocators(elf)
    addresses = [function.address for function in allocator.functions]
    assert (allocator.name, len(addresses)) == (name, len(set(addresses)))
    for symbol in f"malloc calloc realloc free posix_memalign {entry_points}".split():
        assert elf.symbol(symbol).address in addresses
    for function in allocator.functions:
        assert not function.throws or return_sites(elf, function)


@pytest.mark.parametrize("file", ["libstdc++.so.6", "ld-linux-x86-64.so.2"])
def test_what_only_forwards_is_no_allocator(file):
    assert find_allocators(library(file)) == []


def test_glibcs_housekeeping_is_found_shared_and_static():
    for elf in library("libc.so.6"), ElfFile.open(build_text(EMPTY, "-static")):
        (allocator,) = find_allocators(elf)
        assert (allocator.name, len(allocator.internal_code)) == ("glibc", 1)


def test_mimallocs_own_code_is_told_from_the_programs():
    source = "void mi_malloc() {} int mi_free() { return 1; } int _mi_done() { return 2; }"
    elf = ElfFile.open(build_text(source + EMPTY))
    (allocator,) = find_allocators(elf)
    names = {elf.symbol_at(code.start).name for code in allocator.internal_code}
    assert names == {"mi_malloc", "mi_free", "_mi_done"}


def test_mapping_functions():
    found = mapping_functions(library("libc.so.6"))
    assert [(f.role, f.pointer_argument, f.size_argument, f.family) for f in found] == [
        (Role.ALLOCATE, None, 1, Family.MAPPING),
        (Role.FREE, 0, 1, Family.MAPPING),
        (Role.RESIZE, 0, 2, Family.MAPPING),
    ]


@pytest.mark.parametrize("flags", ["address", "leak", "thread", "address -static-libasan"])
def test_sanitizers(flags):
    assert is_sanitized(ElfFile.open(build_text(EMPTY, *f"-fsanitize={flags}".split())))
    assert not is_sanitized(ElfFile.open(build_text(EMPTY, "-fsanitize=undefined")))


def test_custom_allocator():
    elf = ElfFile.open(build_text("void get(void) {} int put(void) { return 1; }" + EMPTY))
    (pool,) = find_allocators(elf, [parse_custom(" get:_, count,size\r\n put:_,ptr ")])
    get, put = pool.functions
    assert (get.role, get.count_argument, get.size_argument) == (Role.ALLOCATE, 1, 2)
    assert (put.role, put.pointer_argument, put.wraps) == (Role.FREE, 1, True)
    assert get.family is put.family is Family.POOL


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "needs a function that allocates"),
        ("get:size", "one that frees"),
        ("get put", "not NAME:ARGUMENTS"),
        ("get:bytes put:ptr", "'bytes'"),
        ("get:size,size put:ptr", "more than one size"),
        ("get:_,_,_,_,_,_,size put:ptr", "first 6"),
        ("get:count put:ptr", "needs a size"),
        ("Pool::get:size put:ptr", "mangled"),
    ],
)
def test_bad_custom_allocators(text, complaint):
    with pytest.raises(MemtraceError, match=complaint):
        parse_custom(text)


def assemble(body):
    text = f".text\n.globl f\n.type f,@function\nf: {body}\n.size f,.-f\n"
    elf = ElfFile.open(build_text(text, "-shared", "-Wl,-z,noexecstack", name="f.s"))
    symbol = elf.symbol("f")
    return elf, Function("f", symbol.address, symbol.size, Role.FREE, pointer_argument=0)


@pytest.mark.parametrize(
    ("body", "offset"),
    [
        ("push %rbx; pop %rbx; ret", 0),
        ("endbr64; push %r12; pop %r12; ret", 4),
        ("test %rdi,%rdi; je 1f; 1: ret", 3),
        ("xor %esi,%esi; jmp 1f; 1: ret", 2),
        ("mov %esi,%edi; jmp 1f; 1: ret", 0),
        ("sub $8,%rsp; push %rbx; ret", 0),
        ("mov %rdi,%rbp; push %rbx; ret", 0),
        ("mov %rdi,%rax; 1: dec %rax; jne 1b; ret", 0),
        ("ret; push %rbx", 0),
    ],
)
def test_probe_site(body, offset):
    elf, function = assemble(body)
    assert probe_site(elf, function) == function.address + offset


def test_return_sites_follow_cold_parts_and_the_plt():
    elf, function = assemble(
        """.cfi_startproc; je cold; js g@PLT; jb free@PLT; ret; .cfi_endproc
        .cfi_startproc; ret; .cfi_endproc
        cold: .cfi_startproc; call abort@PLT; a: ret; .cfi_endproc
        .globl g; g: .cfi_startproc; ret; .cfi_endproc"""
    )
    after_cold = elf.symbol("a").address
    assert return_sites(elf, function) == [after_cold - 7, after_cold, elf.symbol("g").address]
