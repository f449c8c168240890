/* The scanner as a Python module. Columns leave it through Arrow's C data interface, so nothing is copied. */

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "json.h"
#include "sheet.h"

/* These two layouts are fixed by Arrow. */
typedef struct ArrowSchema {
    const char *format, *name, *metadata;
    int64_t flags, n_children;
    struct ArrowSchema **children, *dictionary;
    void (*release)(struct ArrowSchema *);
    void *private_data;
} ArrowSchema;

typedef struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children, *dictionary;
    void (*release)(struct ArrowArray *);
    void *private_data;
} ArrowArray;

#define ARROW_NULLABLE 2
static const char *const ARROW_FORMATS[KINDS] = {"vu", "l", "g", "b", "tdD", "tsu:", "tsu:UTC"};

/* What an exported array owns. Its consumer may release it on any thread, without the GIL. */
typedef struct {
    Column column;
    const void *buffers[4];
    int64_t text_size;
} Exported;

static void release_schema(ArrowSchema *schema) { schema->release = NULL; }

static void release_array(ArrowArray *array) {
    free_column(&((Exported *)array->private_data)->column);
    free(array->private_data);
    array->release = NULL;
}

static void drop_schema(PyObject *capsule) { free(PyCapsule_GetPointer(capsule, "arrow_schema")); }

static void drop_array(PyObject *capsule) {
    ArrowArray *array = PyCapsule_GetPointer(capsule, "arrow_array");
    if (array->release) array->release(array);
    free(array);
}

/* Returns a capsule that owns `size` bytes, all 0. */
static PyObject *new_capsule(size_t size, const char *name, PyCapsule_Destructor drop) {
    void *content = calloc(1, size);
    PyObject *capsule = content ? PyCapsule_New(content, name, drop) : PyErr_NoMemory();
    if (!capsule) free(content);
    return capsule;
}

static void pack_bits(uint8_t *values, size_t count) {
    for (size_t start = 0; start < count; start += 8) {
        uint8_t bits = 0;
        for (size_t index = start; index < count && index < start + 8; index++) bits |= values[index] << index % 8;
        values[start / 8] = bits;
    }
}

/* Returns the capsules of a schema and an array, which takes over the column's buffers. */
static PyObject *export_column(Column *column, size_t rows) {
    if (column->gave_up) return Py_NewRef(Py_None);
    if (column->kind == BOOLEAN) pack_bits(column->values, rows);
    if ((!rows && !resize(&column->values, 0)) || (!column->text_size && !resize(&column->text, 0)))
        return PyErr_NoMemory();
    PyObject *schema = new_capsule(sizeof(ArrowSchema), "arrow_schema", drop_schema), *pair = NULL;
    PyObject *array = schema ? new_capsule(sizeof(ArrowArray), "arrow_array", drop_array) : NULL;
    Exported *owned = array ? malloc(sizeof *owned) : NULL;
    if (owned) {
        *owned =
            (Exported){*column,
                       {column->null_count ? column->validity : NULL, column->values, column->text, &owned->text_size},
                       column->text_size};
        *(ArrowSchema *)PyCapsule_GetPointer(schema, "arrow_schema") = (ArrowSchema){
            .format = ARROW_FORMATS[column->kind], .name = "", .flags = ARROW_NULLABLE, .release = release_schema};
        *(ArrowArray *)PyCapsule_GetPointer(array, "arrow_array") =
            (ArrowArray){.length = rows,
                         .null_count = column->null_count,
                         .n_buffers = column->kind == TEXT ? 4 : 2,
                         .buffers = owned->buffers,
                         .release = release_array,
                         .private_data = owned};
        *column = (Column){0};
        pair = PyTuple_Pack(2, schema, array);
    } else if (array) {
        PyErr_NoMemory();
    }
    Py_XDECREF(schema);
    Py_XDECREF(array);
    return pair;
}

static bool parse_column(PyObject *request, Column *column) {
    int position, kind, convention;
    Py_ssize_t size, word = 0;
    if (!PyArg_Parse(request, "(iiCy#)", &position, &kind, &convention, &column->nulls, &size)) return false;
    while (word < size && column->nulls[word]) word += 1 + column->nulls[word];
    if (!PyTuple_Check(request) || position < 0 || kind < 0 || kind >= KINDS || word != size) {
        PyErr_SetString(PyExc_ValueError, "not a column that can be scanned");
        return false;
    }
    column->position = position, column->kind = kind, column->convention = convention, column->nulls_size = size;
    return true;
}

static bool parse_columns(PyObject *requests, Scan *scan) {
    if (!(scan->columns = calloc(PyTuple_Size(requests) + 1, sizeof(Column)))) return PyErr_NoMemory();
    scan->column_count = PyTuple_Size(requests);
    for (size_t index = 0; index < scan->column_count; index++)
        if (!parse_column(PyTuple_GetItem(requests, index), &scan->columns[index])) return free(scan->columns), false;
    return true;
}

static PyObject *scan_result(Scan *scan) {
    PyObject *columns = PyList_New(scan->column_count);
    for (size_t index = 0; columns && index < scan->column_count; index++) {
        PyObject *column = export_column(&scan->columns[index], scan->rows);
        if (!column || PyList_SetItem(columns, index, column)) Py_CLEAR(columns);
    }
    if (!columns) return NULL;
    return Py_BuildValue("iiiiN", (int)scan->used, (int)scan->lines, (int)scan->rows, (int)scan->wrapped_separators,
                         columns);
}

/* Returns what a scan has found, or None if it gave up, and frees its columns. */
static PyObject *finish(Scan *scan, Outcome outcome) {
    PyObject *result = outcome == DONE ? scan_result(scan) : outcome == GAVE_UP ? Py_NewRef(Py_None) : PyErr_NoMemory();
    for (size_t index = 0; index < scan->column_count; index++) free_column(&scan->columns[index]);
    free(scan->columns);
    return result;
}

static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    Text block;
    Py_ssize_t size, window;
    int separator, spaced, width;
    PyObject *requests;
    if (!PyArg_ParseTuple(args, "y#CpiO!n", &block, &size, &separator, &spaced, &width, &PyTuple_Type, &requests,
                          &window))
        return NULL;
    if (separator > 127 || strchr("\" \r\n", separator)) Py_RETURN_NONE; /* `strchr` finds a 0 too */
    if (width < 0 || window <= 0 || window % 64 || window > MAX_BLOCK_BYTES)
        return PyErr_Format(PyExc_ValueError, "not a width and a window that can be scanned");
    Scan scan = {separator, spaced, width, window};
    if (!parse_columns(requests, &scan)) return NULL;
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = scan_block(&scan, block, size);
    Py_END_ALLOW_THREADS
    return finish(&scan, outcome);
}

static void free_shape(Shape *shape) {
    for (size_t index = 0; shape->fields && index < shape->field_count + !!shape->item; index++)
        free_shape(&shape->fields[index]);
    free(shape->fields);
}

/* Takes an `Outline`. Whatever the result, the caller frees the shape. */
static bool parse_shape(PyObject *outline, Shape *shape) {
    PyObject *fields, *item;
    if (!PyTuple_Check(outline)) return PyErr_Format(PyExc_ValueError, "not an outline");
    if (!PyArg_ParseTuple(outline, "s#iO!O", &shape->key, &shape->key_size, &shape->kinds, &PyTuple_Type, &fields,
                          &item))
        return false;
    shape->field_count = PyTuple_Size(fields);
    if (!(shape->fields = calloc(shape->field_count + 1, sizeof(Shape)))) return PyErr_NoMemory();
    for (size_t index = 0; index < shape->field_count; index++)
        if (!parse_shape(PyTuple_GetItem(fields, index), &shape->fields[index])) return false;
    return item == Py_None || parse_shape(item, shape->item = shape->fields + shape->field_count);
}

static PyObject *py_scan_json(PyObject *Py_UNUSED(module), PyObject *args) {
    Text block;
    Py_ssize_t size;
    PyObject *outline, *requests, *result = NULL;
    if (!PyArg_ParseTuple(args, "y#OO!", &block, &size, &outline, &PyTuple_Type, &requests)) return NULL;
    Scan scan = {0};
    Shape shape = {0};
    if (parse_shape(outline, &shape) && parse_columns(requests, &scan)) {
        Outcome outcome;
        Py_BEGIN_ALLOW_THREADS
        outcome = scan_json(&scan, &shape, block, size);
        Py_END_ALLOW_THREADS
        result = finish(&scan, outcome);
    }
    free_shape(&shape);
    return result;
}

static PyObject *py_scan_xml(PyObject *Py_UNUSED(module), PyObject *args) {
    Text block, styles = NULL;
    Py_ssize_t size, style_count = 0;
    if (!PyArg_ParseTuple(args, "y#|y#", &block, &size, &styles, &style_count)) return NULL;
    Scan scan = {.column_count = styles ? CELL_PARTS : 1};
    if (!(scan.columns = calloc(CELL_PARTS, sizeof(Column)))) return PyErr_NoMemory();
    for (size_t part = 0; part < scan.column_count; part++) scan.columns[part].kind = styles ? CELL_KINDS[part] : TEXT;
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = scan_xml(&scan, block, size, styles, style_count);
    Py_END_ALLOW_THREADS
    return finish(&scan, outcome);
}

static PyObject *py_is_utf8(PyObject *Py_UNUSED(module), PyObject *args) {
    Text text;
    Py_ssize_t size;
    bool valid;
    if (!PyArg_ParseTuple(args, "y#", &text, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    valid = is_utf8(text, size);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(valid);
}

static PyObject *py_is_ascii(PyObject *Py_UNUSED(module), PyObject *args) {
    Text text;
    Py_ssize_t size;
    uint8_t highest;
    if (!PyArg_ParseTuple(args, "y#", &text, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    highest = highest_byte(text, size);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(highest < 0x80);
}

static PyObject *py_count_lines(PyObject *Py_UNUSED(module), PyObject *args) {
    Text text;
    Py_ssize_t size;
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "y#", &text, &size)) return NULL;
    for (Text end = text + size; (text = memchr(text, '\n', end - text)); text++) count++;
    return PyLong_FromSize_t(count);
}

/* Copying from a mapping can be several times quicker than `read`, but raises SIGBUS where the file has shrunk.
 * A handler is therefore in place while any thread copies. Nothing else ever touches the mapping. */
static _Thread_local sigjmp_buf *volatile recovery;
static struct sigaction usual_action;
static int copying; /* threads; the GIL guards it */

static void on_bus_error(int number) {
    if (recovery) siglongjmp(*recovery, 1);
    sigaction(number, &usual_action, NULL); /* it is someone else's */
    raise(number);
}

static bool copy_guarded(char *target, const char *mapped, size_t size) {
    sigjmp_buf here;
    if (sigsetjmp(here, 1)) {
        recovery = NULL;
        return false;
    }
    recovery = &here;
    __asm__ volatile("" ::: "memory"); /* the compiler must not move the copy out from between these */
    memcpy(target, mapped, size);
    __asm__ volatile("" ::: "memory");
    recovery = NULL;
    return true;
}

static PyObject *py_read_mapped(PyObject *Py_UNUSED(module), PyObject *args) {
    int descriptor;
    Py_ssize_t size;
    long long offset;
    bool copied = false;
    if (!PyArg_ParseTuple(args, "inL", &descriptor, &size, &offset)) return NULL;
    if (size <= 0 || offset < 0) Py_RETURN_NONE;
    PyObject *content = PyBytes_FromStringAndSize(NULL, size);
    if (!content) return NULL;
    char *target = PyBytes_AsString(content);
    size_t before = offset % sysconf(_SC_PAGESIZE);
    if (!copying++) sigaction(SIGBUS, &(struct sigaction){.sa_handler = on_bus_error}, &usual_action);
    Py_BEGIN_ALLOW_THREADS
    char *mapped = mmap(NULL, before + size, PROT_READ, MAP_SHARED, descriptor, offset - before);
    if (mapped != MAP_FAILED) {
        copied = copy_guarded(target, mapped + before, size);
        munmap(mapped, before + size);
    }
    Py_END_ALLOW_THREADS
    if (!--copying) sigaction(SIGBUS, &usual_action, NULL);
    if (copied) return content;
    Py_DECREF(content);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"scan", py_scan, METH_VARARGS, NULL},
                                  {"scan_json", py_scan_json, METH_VARARGS, NULL},
                                  {"scan_xml", py_scan_xml, METH_VARARGS, NULL},
                                  {"count_lines", py_count_lines, METH_VARARGS, NULL},
                                  {"is_ascii", py_is_ascii, METH_VARARGS, NULL},
                                  {"is_utf8", py_is_utf8, METH_VARARGS, NULL},
                                  {"read_mapped", py_read_mapped, METH_VARARGS, NULL},
                                  {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "INSTRUCTIONS", INSTRUCTIONS)) Py_CLEAR(module);
    return module;
}
