/* Lists the cells in some rows of a worksheet's XML, or a workbook's shared strings.
 *
 * It takes the XML as spreadsheet programs write it, and gives up at anything else, which is then left to fastexcel.
 * The text is followed by `PADDING` of zeros, at which every reader stops.
 */

#include "append.h"

enum { CELL_ROW, CELL_COLUMN, CELL_CONTENT, CELL_NUMBER, CELL_FORMULA, CELL_TEXT, CELL_PARTS };
static const Kind CELL_KINDS[CELL_PARTS] = {INTEGER, INTEGER, INTEGER, INTEGER, BOOLEAN, TEXT};

/* The first four are those of `Kind` in excel/cells.py. A cell's number is its style, or its shared string. */
typedef enum { HAS_PLAIN, HAS_NUMBER, HAS_STRING, HAS_NO_RESULT, HAS_SHARED } Content;

typedef struct {
    Text at;
    uint8_t *text, *end; /* of the string that is being put together, with room for the whole block */
} Xml;

INLINE bool is_space(uint8_t byte) { return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t'; }

INLINE void skip_spaces(Text *at) {
    while (is_space(**at)) ++*at;
}

/* Moves past an attribute, and the spaces before it. */
INLINE bool skip_attribute(Text *at) {
    Text next = *at;
    skip_spaces(&next);
    if (next == *at) return false;
    while ((uint8_t)((*next | 0x20) - 'a') < 26 || (uint8_t)(*next - '0') <= ':' - '0') next++;
    if (!TAKE(&next, "=\"")) return false;
    while (*next && *next != '"' && *next != '>') next++;
    return *next == '"' && (*at = next + 1);
}

/* Moves past the rest of a tag, after its name. */
INLINE bool end_tag(Text *at, bool *is_empty) {
    while (skip_attribute(at)) {}
    skip_spaces(at);
    *is_empty = TAKE(at, "/");
    return TAKE(at, ">");
}

/* Moves past the rest of an element, after its name, without looking into it. */
static bool skip_element(Text *at, const char *closing) {
    bool is_empty;
    if (!end_tag(at, &is_empty)) return false;
    for (; !is_empty; ++*at) {
        while (**at && **at != '<') ++*at;
        if (!**at || (*at)[1] == '!' || (*at)[1] == '?') return false;
        if (!strncmp((const char *)*at, closing, strlen(closing))) return *at += strlen(closing), true;
    }
    return true;
}

/* Moves past a number of up to nine digits. */
INLINE bool take_count(Text *at, int64_t *count) {
    Text start = *at;
    if (skip_digits(at) - 1 >= 9 || (*start == '0' && *at - start > 1)) return false;
    for (*count = 0; start < *at; start++) *count = *count * 10 + *start - '0';
    return true;
}

/* Moves past what follows an `&`. */
static bool take_entity(Text *at, uint32_t *code) {
    *code = TAKE(at, "amp;") ? '&' : TAKE(at, "lt;") ? '<' : TAKE(at, "gt;") ? '>' : TAKE(at, "quot;") ? '"'
          : TAKE(at, "apos;") ? '\'' : 0;
    if (*code || !TAKE(at, "#")) return *code;
    bool is_hex = TAKE(at, "x");
    size_t count = strspn((const char *)*at, is_hex ? "0123456789abcdefABCDEF" : "0123456789");
    if (count - 1 >= 7 || (*at)[count] != ';') return false;
    *code = strtoul((const char *)*at, NULL, is_hex ? 16 : 10), *at += count + 1;
    return (*code >= ' ' || is_space(*code)) && *code - 0xd800 >= 0x800 && *code < 0x110000;
}

/* Appends the text up to the next tag. Besides XML's escapes it may have Excel's, such as _x000D_. */
static bool take_text(Xml *xml, bool keeps_spaces) {
    uint8_t *start = xml->end, *to = start;
    uint32_t code;
    Text at = xml->at;
    while (*at != '<') {
        uint8_t byte = *at++;
        if (RARELY(byte == '&')) {
            if (!take_entity(&at, &code)) return false;
            to = put_character(to, code);
        } else if (RARELY(byte == '\r')) {
            if (*at != '\n') *to++ = '\n';
        } else if (RARELY(byte < ' ') && !is_space(byte)) {
            return false;
        } else {
            *to++ = byte;
        }
    }
    xml->at = at, at = start;
    while (!keeps_spaces && at < to && is_space(*at)) at++;
    while (!keeps_spaces && at < to && is_space(to[-1])) to--;
    *to = 0, xml->end = to;
    if (at == start && !memchr(at, '_', to - at)) return true;
    for (to = start; at < xml->end;) {
        Text next = at;
        if (TAKE(&next, "_x") && take_hex(&next, &code) && *next == '_') {
            if (code - 0xd800 < 0x800) return false;
            to = put_character(to, code), at = next + 1;
        } else {
            *to++ = *at++;
        }
    }
    xml->end = to;
    return true;
}

/* Reads what is within <si> or <is>: text, or runs of it with their fonts, and perhaps how it is pronounced. */
static bool take_runs(Xml *xml) {
    Text *at = &xml->at;
    for (bool in_run = false, is_empty;;) {
        skip_spaces(at);
        if (TAKE(at, "<t")) {
            bool keeps_spaces = TAKE(at, " xml:space=\"preserve\"");
            is_empty = TAKE(at, "/>") || TAKE(at, " />");
            if (!is_empty && !(TAKE(at, ">") && take_text(xml, keeps_spaces) && TAKE(at, "</t>"))) return false;
        } else if (in_run ? TAKE(at, "</r>") : TAKE(at, "<r>")) {
            in_run = !in_run;
        } else if (TAKE(at, "<rPr")) {
            if (!skip_element(at, "</rPr>")) return false;
        } else if (TAKE(at, "<rPh")) {
            if (!skip_element(at, "</rPh>")) return false;
        } else if (TAKE(at, "<phoneticPr")) {
            if (!end_tag(at, &is_empty) || !is_empty) return false;
        } else {
            return !in_run;
        }
    }
}

static Outcome list_strings(Scan *scan, Xml *xml, Text end) {
    for (Text *at = &xml->at; skip_spaces(at), *at < end; scan->rows++) {
        xml->end = xml->text;
        if (!TAKE(at, "<si/>") && !(TAKE(at, "<si>") && take_runs(xml) && TAKE(at, "</si>"))) return GAVE_UP;
        if (!reserve_row(scan) || !put_text(scan->columns, scan->rows, xml->text, xml->end)) return NO_MEMORY;
    }
    return DONE;
}

/* Moves past a number, and says whether it is a whole one that needs no other spelling. */
INLINE bool take_stored_number(Text *at, bool *is_plain) {
    Text first = *at += **at == '-';
    size_t count = skip_digits(at);
    if (!count || (*first == '0' && count > 1)) return false;
    if (TAKE(at, ".") && !skip_digits(at)) return false;
    if ((**at | 0x20) == 'e') {
        *at += 1 + ((*at)[1] == '-' || (*at)[1] == '+');
        if (!skip_digits(at)) return false;
    }
    *is_plain = *at == first + count && count <= 15;
    return true;
}

static bool is_error(Text at, Text end) {
    static const char *const ERRORS[] = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", NULL};
    for (const char *const *error = ERRORS; *error; error++)
        if (is_word(at, end, *error)) return true;
    return false;
}

/* Reads a cell from after `<c r="`. `styles` has a byte for each, which is 1 if its numbers may be something else. */
INLINE Outcome take_cell(Scan *scan, Xml *xml, Text styles, size_t style_count, int64_t *last_place) {
    static const uint8_t TRUE_TEXT[24] = "true", FALSE_TEXT[24] = "false", NO_RESULT[24] = "=";
    Text *at = &xml->at;
    int64_t row, column = 0, number = -1;
    for (int count = 0; count < 3 && (uint8_t)(**at - 'A') < 26; count++) column = column * 26 + *(*at)++ - 'A' + 1;
    if (!column || !take_count(at, &row) || !row || !TAKE(at, "\"")) return GAVE_UP;
    if (row * 65536 + column <= *last_place) return GAVE_UP;
    *last_place = row * 65536 + column;

    char type = 0;
    for (;;) {
        if (TAKE(at, " s=\"")) {
            if (number >= 0 || !take_count(at, &number) || !TAKE(at, "\"")) return GAVE_UP;
        } else if (TAKE(at, " t=\"")) {
            if (type) return GAVE_UP;
            type = TAKE(at, "s\"") ? 's' : TAKE(at, "n\"") ? 'n' : TAKE(at, "str\"") ? 't' : TAKE(at, "b\"") ? 'b'
                 : TAKE(at, "inlineStr\"") ? 'i' : TAKE(at, "e\"") ? 'e' : 0;
            if (!type) return GAVE_UP;
        } else if (**at != ' ' || !(TAKE(at, " cm=\"") || TAKE(at, " vm=\"") || TAKE(at, " ph=\""))) {
            break;
        } else if (!skip_digits(at) || !TAKE(at, "\"")) {
            return GAVE_UP;
        }
    }
    if (TAKE(at, "/>") || TAKE(at, " />")) return DONE;
    if (!TAKE(at, ">")) return GAVE_UP;
    skip_spaces(at);
    bool has_formula = TAKE(at, "<f"), is_stored = false, is_plain;
    if (has_formula && (type == 'i' || !skip_element(at, "</f>"))) return GAVE_UP;
    skip_spaces(at);

    Content content = HAS_PLAIN;
    Text start = xml->end = xml->text, end = start;
    if (type == 'i') {
        if (TAKE(at, "<is>") && !(take_runs(xml) && TAKE(at, "</is>"))) return GAVE_UP;
        content = HAS_STRING, end = xml->end;
    } else if (TAKE(at, "<v/>") || TAKE(at, "<v />") || TAKE(at, "<v></v>")) {
        is_stored = true;
    } else if (TAKE(at, "<v>") || (type == 't' && TAKE(at, "<v xml:space=\"preserve\">"))) {
        start = *at;
        if (type == 't') {
            if (!take_text(xml, true)) return GAVE_UP;
            content = HAS_STRING, start = xml->text, end = xml->end, is_stored = true;
        } else if (type == 's') {
            if (has_formula || !take_count(at, &number)) return GAVE_UP;
            content = HAS_SHARED, end = *at;
        } else if (type == 'b') {
            bool is_true = TAKE(at, "1");
            if (!is_true && !TAKE(at, "0")) return GAVE_UP;
            start = is_true ? TRUE_TEXT : FALSE_TEXT, end = start + 5 - is_true;
        } else if (type == 'e') {
            end = *at += strcspn((const char *)*at, "<");
            if (!is_error(start, end)) return GAVE_UP;
        } else {
            if (!take_stored_number(at, &is_plain)) return GAVE_UP;
            bool is_styled = (uint64_t)number < style_count && styles[number];
            content = is_plain && !has_formula && !is_styled ? HAS_PLAIN : HAS_NUMBER, end = *at;
        }
        if (!TAKE(at, "</v>")) return GAVE_UP;
    }
    skip_spaces(at);
    if (!TAKE(at, "</c>")) return GAVE_UP;
    if (start == end && !has_formula) return DONE;
    if (start == end && !(is_stored && type == 't')) content = HAS_NO_RESULT, start = NO_RESULT, end = start + 1;

    if (!reserve_row(scan) || !put_text(&scan->columns[CELL_TEXT], scan->rows, start, end)) return NO_MEMORY;
    int64_t parts[] = {row, column, content, number};
    for (int part = 0; part < CELL_FORMULA; part++) ((int64_t *)scan->columns[part].values)[scan->rows] = parts[part];
    scan->columns[CELL_FORMULA].values[scan->rows++] = has_formula;
    return DONE;
}

/* The cells must come in order, and none twice. */
static Outcome list_cells(Scan *scan, Xml *xml, Text end, Text styles, size_t style_count) {
    int64_t last_place = 0;
    bool is_empty;
    for (Text *at = &xml->at; skip_spaces(at), *at < end;) {
        if (TAKE(at, "<c r=\"")) {
            Outcome outcome = take_cell(scan, xml, styles, style_count, &last_place);
            if (outcome != DONE) return outcome;
        } else if (!TAKE(at, "</row>") && !(TAKE(at, "<row") && end_tag(at, &is_empty))) {
            return GAVE_UP;
        }
    }
    return DONE;
}

/* Scans a block of UTF-8: for cells if there are `styles`, and else for shared strings. */
static Outcome scan_xml(Scan *scan, Text block, size_t size, Text styles, size_t style_count) {
    if (size > MAX_BLOCK_BYTES) return GAVE_UP;
    uint8_t *copy = malloc(2 * (size + PADDING));
    if (!copy) return NO_MEMORY;
    memcpy(copy, block, size), memset(copy + size, 0, PADDING);
    Xml xml = {copy, copy + size + PADDING};
    Text end = copy + size;
    Outcome outcome = styles ? list_cells(scan, &xml, end, styles, style_count) : list_strings(scan, &xml, end);
    free(copy);
    return outcome;
}
