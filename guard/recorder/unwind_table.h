/* Derives the rule of bpf/walk.h for one address from a module's .eh_frame_hdr, inside the process.
 * Every byte is fetched through walk_read, so a damaged or vanishing table cannot cause a fault. */
#ifndef MEMTRACE_RECORDER_UNWIND_TABLE_H
#define MEMTRACE_RECORDER_UNWIND_TABLE_H

#include "memory.h"

enum { DWARF_BP = 6, DWARF_SP = 7, DWARF_IP = 16, REMEMBERED_ROWS = 4 };
enum { ENCODED_UDATA4 = 0x03, ENCODED_TABLE = 0x3b };

struct cursor {
    struct walk_memory *memory;
    u64 at;
    bool failed;
};

/* How to find the frame address and the caller's rbp. */
struct row {
    int offset, saved_bp;
    u8 base;
    bool indirect, bp_at_bp, bp_lost, outermost;
};

struct common_entry {
    u64 code_factor, instructions, end;
    long data_factor;
    u8 encoding;
    bool augmented, signal;
};

COLD u64 take(struct cursor *cursor, int bytes) {
    u64 value = 0, word = 0;
    for (int index = 0; index < bytes; index++, cursor->at++) {
        cursor->failed |= !walk_read(cursor->memory, cursor->at & -8ull, &word);
        value |= (cursor->failed ? 0 : word >> cursor->at % 8 * 8 & 255) << index * 8;
    }
    return value;
}

COLD long take_leb(struct cursor *cursor, bool is_signed) {
    u64 value = 0, byte, shift = 0;
    do {
        byte = take(cursor, 1);
        value |= (byte & 127) << shift;
        shift += 7;
    } while (byte & 128 && shift < 63);
    return is_signed && byte & 64 ? value | -1ull << shift : value;
}

/* The value as stored: what it is relative to does not matter here. */
COLD u64 take_encoded(struct cursor *cursor, u8 encoding) {
    u8 format = encoding & 7;
    return format == 1 ? (u64)take_leb(cursor, false)
                       : take(cursor, format == 2   ? 2
                                      : format == 3 ? 4
                                                    : 8);
}

COLD void read_common_entry(struct cursor *cursor, struct common_entry *common) {
    u64 length = take(cursor, 4);
    common->end = cursor->at + length;
    cursor->at += 5;
    u64 letters = 0;
    for (u64 letter, shift = 0; shift < 64 && (letter = take(cursor, 1)); shift += 8)
        letters |= letter << shift;
    common->code_factor = take_leb(cursor, false);
    common->data_factor = take_leb(cursor, true);
    take_leb(cursor, false);
    common->augmented = (u8)letters == 'z';
    length = common->augmented ? take_leb(cursor, false) : 0;
    common->instructions = cursor->at + length;
    for (; letters; letters >>= 8) {
        u8 letter = letters;
        if (letter == 'R')
            common->encoding = take(cursor, 1);
        else if (letter == 'P')
            take_encoded(cursor, take(cursor, 1));
        else if (letter == 'L')
            take(cursor, 1);
        common->signal |= letter == 'S';
    }
}

/* A saved register: `offset` from the frame address, or 0 if it keeps its value. */
HOT void row_save(struct row *row, u64 column, long offset) {
    if (column == DWARF_BP)
        row->saved_bp = -offset, row->bp_at_bp = row->bp_lost = false;
}

/* The only expressions understood are those of a realigned frame: rbp + n, and *(rbp + n). */
COLD bool take_bp_expression(struct cursor *cursor, bool indirect, int *offset) {
    u64 length = take_leb(cursor, false), end = cursor->at + length;
    bool matches = take(cursor, 1) == 0x70 + DWARF_BP;
    *offset = take_leb(cursor, true);
    matches &= (!indirect || take(cursor, 1) == 0x06) && cursor->at == end;
    cursor->at = end;
    return matches;
}

/* Runs an instruction that neither advances the address nor remembers a row. */
COLD void change_row(struct cursor *cursor, u8 code, long factor, struct row *row) {
    if (code >= 0x80) { /* offset, restore */
        row_save(row, code & 63, code < 0xc0 ? take_leb(cursor, false) * factor : 0);
    } else if (code == 0x0e || code == 0x13) { /* def_cfa_offset, and its signed form */
        row->offset = code == 0x0e ? take_leb(cursor, false) : take_leb(cursor, true) * factor;
    } else if (code == 0x0f) { /* def_cfa_expression */
        row->indirect = true;
        row->base = take_bp_expression(cursor, true, &row->offset) ? DWARF_BP : 0;
    } else if (code) {
        u64 column = take_leb(cursor, false);
        int offset = 0;
        switch (code) {
        case 0x05: /* offset_extended */
        case 0x11: /* offset_extended_sf */
            return row_save(row, column, take_leb(cursor, code == 0x11) * factor);
        case 0x06: /* restore_extended */
        case 0x07: /* undefined */
        case 0x08: /* same_value */
            row->outermost |= code == 0x07 && column == DWARF_IP;
            return row_save(row, column, 0);
        case 0x0c: /* def_cfa */
        case 0x12: /* def_cfa_sf */
            row->offset = take_leb(cursor, code == 0x12) * (code == 0x12 ? factor : 1);
            /* fall through */
        case 0x0d: /* def_cfa_register */
            row->base = column, row->indirect = false;
            return;
        case 0x09: /* register */
        case 0x14: /* val_offset */
        case 0x15: /* val_offset_sf */
            take_leb(cursor, false);
            row->bp_lost |= column == DWARF_BP;
            return;
        case 0x10:   /* expression */
        case 0x16: { /* val_expression */
            bool at_bp = take_bp_expression(cursor, false, &offset) && !offset && code == 0x10;
            if (column == DWARF_BP)
                row->bp_at_bp = at_bp, row->bp_lost = !at_bp;
            return;
        }
        default:
            cursor->failed |= code != 0x2e; /* GNU_args_size */
        }
    }
}

/* Runs instructions up to `end`, or until they pass `distance` bytes into the function. */
COLD void run_instructions(struct cursor *cursor, u64 end, const struct common_entry *common,
                           u64 distance, struct row *row) {
    struct row remembered[REMEMBERED_ROWS];
    u32 depth = 0;
    for (u64 location = 0; cursor->at < end && location <= distance && !cursor->failed;) {
        u8 code = take(cursor, 1);
        if (code >> 6 == 1)
            location += (code & 63) * common->code_factor;
        else if (code >= 0x02 && code <= 0x04)
            location += take(cursor, 1 << (code - 2)) * common->code_factor;
        else if (code == 0x0a && depth < REMEMBERED_ROWS)
            remembered[depth++] = *row;
        else if (code == 0x0b && depth)
            *row = remembered[--depth];
        else
            change_row(cursor, code, common->data_factor, row);
    }
}

COLD u32 rule_for_row(const struct row *row) {
    if (row->outermost)
        return RULE_OUTERMOST;
    u32 offset = row->indirect ? -row->offset : row->offset, saved_bp = row->saved_bp;
    if ((offset | saved_bp) % 8 || offset >> 22 || saved_bp >> 13 || row->bp_lost ||
        row->indirect != row->bp_at_bp || (row->base != DWARF_SP && row->base != DWARF_BP))
        return RULE_UNSUPPORTED;
    if (row->indirect)
        return RULE(RULE_REALIGNED, offset / 8, 0);
    return RULE(row->base == DWARF_SP ? RULE_FROM_SP : RULE_FROM_BP, offset / 8, saved_bp / 8);
}

/* `table` is the address of .eh_frame_hdr, and `address` lies within an instruction. */
COLD u32 unwind_table_rule(struct walk_memory *memory, u64 table, u64 address) {
    struct cursor cursor = {memory, table, false};
    u64 formats = take(&cursor, 4);
    if ((u8)formats != 1 || formats >> 16 != (ENCODED_TABLE << 8 | ENCODED_UDATA4))
        return RULE_GUESS;
    take_encoded(&cursor, formats >> 8);
    u64 low = 0, high = take(&cursor, 4), index = cursor.at, start = 0, entry = 0;
    while (low < high) {
        u64 middle = (low + high) / 2;
        cursor.at = index + middle * 8;
        u64 function = table + (int)take(&cursor, 4);
        if (function > address) {
            high = middle;
            continue;
        }
        start = function, entry = table + (int)take(&cursor, 4), low = middle + 1;
    }
    if (!entry)
        return RULE_GUESS;

    cursor.at = entry;
    u64 end = entry + 4 + take(&cursor, 4);
    cursor.at = entry + 4 - take(&cursor, 4);
    struct common_entry common = {0};
    read_common_entry(&cursor, &common);
    cursor.at = entry + 8;
    take_encoded(&cursor, common.encoding);
    if (address - start >= take_encoded(&cursor, common.encoding))
        return RULE_GUESS;
    if (common.signal)
        return RULE_SIGNAL;
    u64 skipped = common.augmented ? take_leb(&cursor, false) : 0;
    u64 instructions = cursor.at + skipped;

    struct row row = {0};
    cursor.at = common.instructions;
    run_instructions(&cursor, common.end, &common, -1, &row);
    cursor.at = instructions;
    run_instructions(&cursor, end, &common, address - start, &row);
    return cursor.failed ? RULE_UNSUPPORTED : rule_for_row(&row);
}

#endif
