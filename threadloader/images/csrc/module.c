/* The Python face of the kernel: checks the arguments, then works without the GIL.
   kernel.py is its only caller, and _kernel.pyi describes the functions.
   It keeps to the stable ABI of Python 3.11, so that one wheel serves every later release. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "files.h"
#include "jpeg.h"
#include "sample.h"

#define LARGE_BYTES (8 << 20) /* of an output that would not stay in the cache until it is read */

typedef struct {
    double current; /* the sample being worked on, for whoever reports a hang */
    Timing timing;
} Progress;

typedef struct {
    Source source;
    Py_buffer view; /* keeps the source's memory alive and in place */
    Status status;
} Item;

static const Simd *(*const SIMDS[])(void) = {simd_avx512, simd_avx2, simd_neon, simd_scalar};
#define SIMD_COUNT (sizeof SIMDS / sizeof *SIMDS)

static bool require(bool condition, const char *message)
{
    if (!condition)
        PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static bool is_aligned(const Py_buffer *view, size_t alignment)
{
    return view->len == 0 || (uintptr_t)view->buf % alignment == 0;
}

static const Simd *find_simd(const char *name)
{
    for (size_t i = 0; i < SIMD_COUNT; i++) {
        const Simd *simd = SIMDS[i]();
        if (simd && strcmp(simd->name, name) == 0)
            return simd;
    }
    return NULL;
}

/* Bytes cannot change, so they may be read without the GIL after this check. */
static bool parse_program(Program *program, PyObject *bytes)
{
    if (!require(PyBytes_Check(bytes), "a program must be bytes"))
        return false;
    size_t size = (size_t)PyBytes_Size(bytes);
    const void *start = PyBytes_AsString(bytes);
    if (!require(size % sizeof(Op) == 0 && (uintptr_t)start % _Alignof(Op) == 0,
                 "a program has the wrong length"))
        return false;
    *program = (Program){start, (const Op *)start + size / sizeof(Op)};
    return require(program_is_valid(*program), "a program has an argument out of range");
}

static bool parse_path(Item *item, PyObject *path)
{
    PyObject *name;
    if (!PyUnicode_FSConverter(path, &name)) {
        if (!PyErr_ExceptionMatches(PyExc_ValueError))
            return false;
        PyErr_Clear(); /* Python's open() will say what is wrong with this one name */
        item->status = DECLINED;
        return true;
    }
    bool held = PyObject_GetBuffer(name, &item->view, PyBUF_SIMPLE) == 0;
    Py_DECREF(name);
    item->source = (Source){.kind = SOURCE_PATH, .data = item->view.buf};
    return held;
}

static bool parse_source(Item *item, PyObject *object)
{
    if (PyUnicode_Check(object))
        return parse_path(item, object);
    Py_buffer *view = &item->view;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO))
        return false;
    if (!require(!view->format || strcmp(view->format, "B") == 0, "a source must hold uint8"))
        return false;
    if (view->ndim == 1 && PyBuffer_IsContiguous(view, 'C')) {
        item->source = (Source){.kind = SOURCE_ENCODED, .data = view->buf, .size = view->len};
        return true;
    }
    Py_ssize_t channels = view->ndim == 3 ? view->shape[2] : view->ndim == 2;
    if (!require((channels == 1 || channels == 3 || channels == 4) && view->strides &&
                     view->shape[0] <= MAX_SIDE && view->shape[1] <= MAX_SIDE,
                 "a source must be a path, bytes, or pixels of 1, 3 or 4 channels"))
        return false;
    const Py_ssize_t *strides = view->strides, channel = channels > 1 ? strides[2] : 0;
    item->source = (Source){
        .kind = SOURCE_PIXELS,
        .data = view->buf,
        .width = (int)view->shape[1],
        .height = (int)view->shape[0],
        .strides = {strides[0], strides[1], channel},
        .is_padded = channels == PIXEL_BYTES && strides[1] == PIXEL_BYTES && channel == 1,
    };
    return true;
}

static bool parse_output(Output *output, const Recipe *recipe, const Py_buffer *out,
                         const Py_buffer *table, Py_ssize_t count)
{
    Py_ssize_t bytes = table->len / (3 * 256);
    if (!require(table->len == bytes * 3 * 256 &&
                     (bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8),
                 "table must hold 3 x 256 values of 1, 2, 4 or 8 bytes"))
        return false;
    output->values = out->buf;
    output->table = table->buf;
    output->value_bytes = (int)bytes;
    uint8_t changes = bytes != 1;
    for (int i = 0; i < 3 * 256; i++)
        changes |= ((const uint8_t *)table->buf)[i] ^ (uint8_t)i;
    output->is_identity = !changes;
    output->is_large = out->len >= LARGE_BYTES;
    int channels = output->channels;
    return require(is_aligned(out, bytes) && is_aligned(table, bytes), "out or table is unaligned") &&
           require(channels == 1 || channels == 3 || (channels == 4 && output->is_identity),
                   "channels must be 1 or 3, or 4 with the identity table") &&
           require(recipe->width > 0 && recipe->height > 0 &&
                       (double)channels * bytes * recipe->width * recipe->height * count ==
                           (double)out->len,
                   "out does not have the size of the samples");
}

static PyObject *list_failures(const Item *items, Py_ssize_t count)
{
    PyObject *failures = PyList_New(0);
    for (Py_ssize_t i = 0; failures && i < count; i++) {
        if (items[i].status == DONE)
            continue;
        PyObject *failure = Py_BuildValue("ni", i, (int)items[i].status);
        if (!failure || PyList_Append(failures, failure))
            Py_CLEAR(failures);
        Py_XDECREF(failure);
    }
    return failures;
}

static PyObject *run_sources(PyObject *sources, PyObject *programs, Output output,
                             Py_ssize_t out_bytes, const Recipe *recipe, uint64_t position,
                             Progress *progress)
{
    Py_ssize_t count = PyTuple_Size(sources), parsed = 0;
    Item *items = PyMem_Calloc((size_t)count + 1, sizeof *items);
    if (!items)
        return PyErr_NoMemory();
    for (; parsed < count; parsed++) {
        Item *item = &items[parsed];
        PyObject *program = PyTuple_GetItem(programs, parsed);
        if (!parse_source(item, PyTuple_GetItem(sources, parsed)))
            break;
        if (parsed && program == PyTuple_GetItem(programs, parsed - 1))
            item->source.program = item[-1].source.program;
        else if (!parse_program(&item->source.program, program))
            break;
    }
    PyObject *failures = NULL;
    if (parsed == count) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            progress->current = (double)i;
            if (items[i].status == DONE)
                items[i].status = make_sample(&output, &items[i].source, recipe,
                                              position + (uint64_t)i, &progress->timing);
            output.values = (char *)output.values + out_bytes / count;
        }
        Py_END_ALLOW_THREADS
        failures = list_failures(items, count);
    }
    for (Py_ssize_t i = 0; i < count; i++)
        PyBuffer_Release(&items[i].view);
    PyMem_Free(items);
    return failures;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *sources, *programs, *failures = NULL;
    Py_buffer out, table, progress;
    Recipe recipe;
    unsigned long long key, position;
    int channels, channels_last, reduced_decode;
    const char *simd;
    if (!PyArg_ParseTuple(arguments, "O!O!w*iiipy*KKdpsw*", &PyTuple_Type, &sources, &PyTuple_Type,
                          &programs, &out, &recipe.width, &recipe.height, &channels, &channels_last,
                          &table, &key, &position, &recipe.max_pixels, &reduced_decode, &simd,
                          &progress))
        return NULL;
    Output output = {.channels = channels, .channels_last = channels_last};
    recipe.key = key;
    recipe.reduced_decode = reduced_decode;
    recipe.simd = find_simd(simd);
    Py_ssize_t count = PyTuple_Size(sources);
    if (require(recipe.simd, "this processor does not have that instruction set") &&
        require(progress.len == sizeof(Progress) && is_aligned(&progress, sizeof(double)),
                "progress must hold four doubles") &&
        require(PyTuple_Size(programs) == count, "each source needs a program") &&
        parse_output(&output, &recipe, &out, &table, count))
        failures = run_sources(sources, programs, output, out.len, &recipe, position, progress.buf);
    PyBuffer_Release(&out);
    PyBuffer_Release(&table);
    PyBuffer_Release(&progress);
    return failures;
}

static PyObject *jpeg_size(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer data;
    double max_pixels;
    int must_be_predictable;
    if (!PyArg_ParseTuple(arguments, "y*dp", &data, &max_pixels, &must_be_predictable))
        return NULL;
    unsigned width = 0, height = 0;
    Py_BEGIN_ALLOW_THREADS
    Jpeg jpeg;
    if (jpeg_open(&jpeg, data.buf, (size_t)data.len, max_pixels) == DONE) {
        if (!must_be_predictable || jpeg_is_predictable(&jpeg))
            width = jpeg.info.image_width, height = jpeg.info.image_height;
        jpeg_close(&jpeg);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return width ? Py_BuildValue("II", width, height) : Py_NewRef(Py_None);
}

/* numpy's take() widens every index to 64 bits first, which doubles the cost. */
static PyObject *look_up(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer levels, table, out;
    if (!PyArg_ParseTuple(arguments, "y*y*w*", &levels, &table, &out))
        return NULL;
    const Py_ssize_t width = table.len / 256, count = levels.len;
    bool is_scalar = width == 1 || width == 2 || width == 4 || width == 8;
    bool valid = require(is_scalar && table.len == 256 * width,
                         "the table must hold 256 values of 1, 2, 4 or 8 bytes") &&
                 require(out.len == count * width, "out does not suit the levels");
    if (valid) {
        const uint8_t *in = levels.buf, *values = table.buf;
        uint8_t *to = out.buf;
        Py_BEGIN_ALLOW_THREADS
#define LOOK_UP(bytes)                                                                             \
    for (Py_ssize_t i = 0; width == bytes && i < count; i++)                                       \
    memcpy(to + i * bytes, values + in[i] * bytes, bytes)
        LOOK_UP(1);
        LOOK_UP(2);
        LOOK_UP(4);
        LOOK_UP(8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&levels);
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    PyObject *names = PyList_New(0);
    for (size_t i = 0; names && i < SIMD_COUNT; i++) {
        if (!SIMDS[i]())
            continue;
        PyObject *name = PyUnicode_FromString(SIMDS[i]()->name);
        if (!name || PyList_Append(names, name))
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *own_decoder_agrees(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    return PyBool_FromLong(jpeg_own_decoder_agrees());
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, NULL},
    {"jpeg_size", jpeg_size, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
    {"stat_files", stat_files, METH_O, NULL},
    {"read_whole_file", read_whole_file, METH_VARARGS, NULL},
    {"own_decoder_agrees", own_decoder_agrees, METH_NOARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernel",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
