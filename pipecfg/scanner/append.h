/* Builds columns a row at a time, for the formats that are not split into cells beforehand. */

#pragma once

#include "scan.h"

/* Makes room for the row after the last, whose index is `scan->rows`. */
INLINE bool reserve_row(Scan *scan) { return scan->rows < scan->capacity || reserve_rows(scan, scan->rows + 256, 0); }

INLINE void *value_in(const Column *column, size_t row) { return column->values + row * VALUE_BYTES[column->kind]; }

INLINE void put_null(Column *column, size_t row) {
    memset(value_in(column, row), 0, VALUE_BYTES[column->kind]);
    column->validity[row / 8] &= ~(1 << row % 8);
    column->null_count++;
}

/* At least 16 bytes must be readable beyond the text. Returns false if there is no memory for it. */
INLINE bool put_text(Column *column, size_t row, Text at, Text end) {
    size_t needed = column->text_size + (end - at) + 32;
    if (RARELY(needed > column->text_capacity)) {
        if (!resize(&column->text, 2 * needed)) return false;
        column->text_capacity = 2 * needed;
    }
    write_text(column, at, end, false, value_in(column, row));
    return true;
}

/* The three readers below rely on a line feed or a 0 after the text, and on `PADDING` beyond that. */
#define TAKE(at, word) (!memcmp(*(at), word, sizeof word - 1) && (*(at) += sizeof word - 1))

INLINE size_t skip_digits(Text *at) {
    Text start = *at;
    while ((uint8_t)(**at - '0') < 10) ++*at;
    return *at - start;
}

/* Moves past four hexadecimal digits. */
static bool take_hex(Text *at, uint32_t *code) {
    *code = 0;
    for (int count = 0; count < 4; count++, ++*at) {
        uint8_t digit = **at - '0', letter = (**at | 0x20) - 'a';
        if (digit > 9 && letter > 5) return false;
        *code = *code * 16 + (digit <= 9 ? digit : letter + 10);
    }
    return true;
}

/* Writes a character as UTF-8, and returns its end. */
static uint8_t *put_character(uint8_t *to, uint32_t code) {
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *to++ = more ? (0xff80 >> more | code >> 6 * more) & 0xff : code;
    while (more--) *to++ = 0x80 | (code >> 6 * more & 63);
    return to;
}
