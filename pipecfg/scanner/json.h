/* Holds a block of JSON Lines against the shape that is known of them, and reads some keys as typed columns.
 *
 * Every line must be blank, or a valid object that repeats no key and would teach `JsonShape` nothing. Or else the scan
 * gives up. No reader moves past a line feed, and `PADDING` follows the last one.
 */

#include "append.h"

/* The bits of `ValueKind`. */
enum { IS_BOOLEAN = 1, IS_INTEGER = 2, IS_WIDE = 4, IS_FLOAT = 8, IS_STRING = 64, IS_LIST = 128, IS_RECORD = 256 };

typedef struct Shape {
    Text key;
    size_t key_size, field_count;
    int kinds;
    struct Shape *fields, *item;
    Column *column; /* that gets its values, if any */
    size_t seen_in; /* the number of the last object that had this key */
} Shape;

typedef struct {
    Scan *scan;
    Shape *shape;
    size_t objects;
    uint8_t *scratch; /* as large as the block */
} JsonScan;

INLINE Text after_gap(Text at) {
    while (RARELY(*at <= ' ') && (*at == ' ' || *at == '\t' || *at == '\r')) at++;
    return at;
}

/* Finishes `take_string` for one that has an escape at `at`. Its text is put together in `to`. */
static Text take_escaped(Text at, uint8_t *to, Text *start, Text *end) {
    static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    memcpy(to, *start, at - *start);
    uint8_t *next = to + (at - *start);
    while (*at != '"') {
        uint32_t code, low;
        const char *letter;
        if (*at < ' ') return NULL;
        if (*at != '\\') {
            *next++ = *at++;
        } else if (at[1] && (letter = strchr(LETTERS, at[1]))) {
            *next++ = MEANINGS[letter - LETTERS], at += 2;
        } else {
            if (!TAKE(&at, "\\u") || !take_hex(&at, &code)) return NULL;
            if (code - 0xd800 < 0x800) {
                if (code >= 0xdc00 || !TAKE(&at, "\\u") || !take_hex(&at, &low) || low - 0xdc00 >= 0x400) return NULL;
                code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
            }
            next = put_character(next, code);
        }
    }
    *start = to, *end = next;
    return at + 1;
}

/* Finds the text of the string that opens at `at`. This and the other readers return what follows, or NULL. */
INLINE Text take_string(const JsonScan *json, Text at, Text *start, Text *end) {
    for (*start = ++at;; at += 8) {
        /* Flipping one bit puts the quote just above the control characters. Only the lowest bit found is sure. */
        uint64_t word = load(at), flipped = word ^ EACH_BYTE(2), slashes = word ^ EACH_BYTE('\\');
        uint64_t stops = ((flipped - EACH_BYTE(0x21)) | (slashes - EACH_BYTE(1))) & ~word & EACH_BYTE(0x80);
        if (!stops) continue;
        *end = at += __builtin_ctzll(stops) / 8;
        return RARELY(*at != '"') ? take_escaped(at, json->scratch, start, end) : at + 1;
    }
}

/* Takes the numbers whose kind is plain from their length. */
INLINE Text take_number(Text at, int kinds) {
    bool negative = *at == '-';
    Text first = at += negative;
    size_t count = skip_digits(&at);
    if (!count || (*first == '0' && count > 1)) return NULL;
    if (*at != '.' && (*at | 0x20) != 'e') {
        if (negative && *first == '0') return NULL;
        if (count <= 15 && kinds & IS_INTEGER) return at;
        bool fits = count <= 18 || (count == 19 && memcmp(first, "9223372036854775807", 19) <= 0);
        return fits && kinds & IS_WIDE ? at : NULL;
    }
    if (*at == '.' && (at++, !skip_digits(&at))) return NULL;
    if (RARELY(at - first > 17)) {
        if (at - first > 38) return NULL;
        for (count = 0; first < at; first++) count += *first != '.' && (count || *first != '0');
        if (count > 17) return NULL;
    }
    if ((*at | 0x20) == 'e') {
        at += 1 + (at[1] == '-' || at[1] == '+');
        if (skip_digits(&at) - 1 >= 2) return NULL;
    }
    return kinds & IS_FLOAT ? at : NULL;
}

static Text take_record(JsonScan *json, const Shape *shape, Text at);
static Text take_list(JsonScan *json, const Shape *shape, Text at);

INLINE Text take_value(JsonScan *json, const Shape *shape, Text at) {
    Column *column = shape->column;
    Text start = at, end;
    bool fits; /* the kind of the column, whose dates and times are strings */
    if (*at == '"') {
        if (!(shape->kinds & IS_STRING) || !(at = take_string(json, at, &start, &end))) return NULL;
        fits = column && (column->kind == TEXT || column->kind >= DATE);
    } else if (*at <= '9') {
        if (!(end = at = take_number(at, shape->kinds))) return NULL;
        fits = column && (column->kind == INTEGER || column->kind == FLOAT);
    } else if (TAKE(&at, "null")) {
        if (column) put_null(column, json->scan->rows);
        return at;
    } else if (shape->kinds & IS_BOOLEAN && (TAKE(&at, "true") || TAKE(&at, "false"))) {
        end = at, fits = column && column->kind == BOOLEAN;
    } else {
        if (column) column->gave_up = true;
        if (*at == '{' && shape->kinds & IS_RECORD) return take_record(json, shape, at);
        return *at == '[' && shape->item ? take_list(json, shape->item, at) : NULL;
    }
    if (column && !column->gave_up) {
        size_t row = json->scan->rows;
        column->gave_up = !fits || !(column->kind == TEXT ? put_text(column, row, start, end)
                                   : write_value(column->kind, column->convention, start, end, value_in(column, row)));
    }
    return at;
}

static Text take_list(JsonScan *json, const Shape *item, Text at) {
    if (*(at = after_gap(at + 1)) == ']') return at + 1;
    for (;; at = after_gap(at + 1)) {
        if (!(at = take_value(json, item, at))) return NULL;
        if (*(at = after_gap(at)) != ',') return *at == ']' ? at + 1 : NULL;
    }
}

static Text take_record(JsonScan *json, const Shape *shape, Text at) {
    size_t number = ++json->objects, next = 0;
    if (*(at = after_gap(at + 1)) == '}') return at + 1;
    for (Text key, end;; at = after_gap(at + 1)) {
        if (*at != '"' || !(at = take_string(json, at, &key, &end))) return NULL;
        Shape *field = NULL;
        for (size_t tries = 0; !field; tries++) { /* the keys usually come in order */
            if (tries == shape->field_count) return NULL;
            next = next < shape->field_count ? next : 0;
            field = &shape->fields[next++];
            if (field->key_size != (size_t)(end - key) || memcmp(field->key, key, end - key)) field = NULL;
        }
        if (field->seen_in == number || *(at = after_gap(at)) != ':') return NULL;
        field->seen_in = number;
        if (!(at = take_value(json, field, after_gap(at + 1)))) return NULL;
        if (*(at = after_gap(at)) != ',') return *at == '}' ? at + 1 : NULL;
    }
}

static Outcome scan_lines(JsonScan *json, Text at, Text end) {
    Scan *scan = json->scan;
    for (const Shape *shape = json->shape; at < end; at++) {
        if (*(at = after_gap(at)) == '\n') continue;
        if (!reserve_row(scan)) return NO_MEMORY;
        size_t number = json->objects + 1;
        if (*at != '{' || !(at = take_record(json, shape, at)) || *(at = after_gap(at)) != '\n') return GAVE_UP;
        for (Column *column = scan->columns; column < scan->columns + scan->column_count; column++)
            if (shape->fields[column->position].seen_in != number) put_null(column, scan->rows);
        scan->rows++;
    }
    return DONE;
}

/* Scans a block of UTF-8. A column's `position` is that of its key among the shape's fields. */
static Outcome scan_json(Scan *scan, Shape *shape, Text block, size_t size) {
    if (size > MAX_BLOCK_BYTES) return GAVE_UP;
    for (Column *column = scan->columns; column < scan->columns + scan->column_count; column++) {
        if (column->position >= shape->field_count || shape->fields[column->position].column) return GAVE_UP;
        shape->fields[column->position].column = column;
    }
    size_t cut = size > PADDING ? size - PADDING : 0; /* the last lines are copied, to have bytes after them */
    while (cut && block[cut - 1] != '\n') cut--;
    JsonScan json = {scan, shape, 0, malloc(size + PADDING)};
    uint8_t *tail = calloc(size - cut + PADDING, 1);
    Outcome outcome = tail && json.scratch ? scan_lines(&json, block, block + cut) : NO_MEMORY;
    if (outcome == DONE) {
        memcpy(tail, block + cut, size - cut), tail[size - cut] = '\n';
        outcome = scan_lines(&json, tail, tail + size - cut + 1);
    }
    free(tail), free(json.scratch);
    return outcome;
}
