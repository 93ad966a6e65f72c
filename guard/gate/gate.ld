/* memtrace maps the file up to gate_state and fresh memory from there on. Addresses are offsets in
 * the file, and nothing needs relocation. */
PHDRS { code PT_LOAD FILEHDR PHDRS FLAGS(5); }

SECTIONS {
    . = SIZEOF_HEADERS;
    .text : { *(.text .text.* .rodata .rodata.*) } :code
    .templates : { *(.templates) } :code
    . = ALIGN(4096);
    gate_state = .;
    .bss (NOLOAD) : {
        *(.bss.wiped)
        . = ALIGN(4096);
        gate_wiped_end = .;
        *(.bss)
        . = ALIGN(4096);
    } :NONE
    gate_ring = .;
    .forbidden : { *(.data .data.* .got .got.*) } :NONE
    ASSERT(SIZEOF(.forbidden) == 0, "the gate can hold no initialised data")
    /DISCARD/ : { *(.comment .note.* .eh_frame) }
}
