/* The Python face of the kernel: checks the arguments, then works without the GIL.
   kernel.py is its only caller, and _kernel.pyi describes the functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "jpeg.h"
#include "sample.h"

typedef struct {
    double current; /* the sample being worked on, for whoever reports a hang */
    Timing timing;
} Progress;

typedef struct {
    Source source;
    Py_buffer view; /* keeps the source's memory alive and in place */
    Status status;
} Item;

static const Simd *(*const SIMDS[])(void) = {simd_avx2, simd_neon, simd_scalar};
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

static bool parse_program(Recipe *recipe, Op *ops, const Py_buffer *program)
{
    size_t size = (size_t)program->len, count = size / sizeof(Op);
    if (!require(size % sizeof(Op) == 0 && count <= MAX_OPS, "program has the wrong length"))
        return false;
    if (size)
        memcpy(ops, program->buf, size);
    recipe->ops = ops;
    recipe->op_count = (int)count;
    return require(program_is_valid(ops, count), "program has an argument out of range");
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
    if (!require(view->ndim == 3 && view->strides && view->shape[2] == 3 &&
                     view->shape[0] <= MAX_SIDE && view->shape[1] <= MAX_SIDE,
                 "a source must be a path, bytes, or pixels of shape (height, width, 3)"))
        return false;
    item->source = (Source){SOURCE_PIXELS,       view->buf,           0,
                            (int)view->shape[1], (int)view->shape[0],
                            {view->strides[0], view->strides[1], view->strides[2]}};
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
    output->is_identity = bytes == 1;
    for (int i = 0; output->is_identity && i < 3 * 256; i++)
        output->is_identity = ((const uint8_t *)table->buf)[i] == i % 256;
    return require(is_aligned(out, bytes) && is_aligned(table, bytes), "out or table is unaligned") &&
           require(recipe->width > 0 && recipe->height > 0 &&
                       3.0 * bytes * recipe->width * recipe->height * count == (double)out->len,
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

static PyObject *run_sources(PyObject *sources, Output output, Py_ssize_t out_bytes,
                             const Recipe *recipe, uint64_t position, Progress *progress)
{
    Py_ssize_t count = PyTuple_GET_SIZE(sources), parsed = 0;
    Item *items = PyMem_Calloc((size_t)count + 1, sizeof *items);
    if (!items)
        return PyErr_NoMemory();
    while (parsed < count && parse_source(&items[parsed], PyTuple_GET_ITEM(sources, parsed)))
        parsed++;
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
    PyObject *sources, *failures = NULL;
    Py_buffer out, program, table, progress;
    Op ops[MAX_OPS];
    Recipe recipe;
    unsigned long long key, position;
    int channels_last, reduced_decode;
    const char *simd;
    if (!PyArg_ParseTuple(arguments, "O!w*iipy*y*KKdpsw*", &PyTuple_Type, &sources, &out,
                          &recipe.width, &recipe.height, &channels_last, &program, &table, &key,
                          &position, &recipe.max_pixels, &reduced_decode, &simd, &progress))
        return NULL;
    Output output = {.channels_last = channels_last};
    recipe.key = key;
    recipe.reduced_decode = reduced_decode;
    recipe.simd = find_simd(simd);
    if (require(recipe.simd, "this processor does not have that instruction set") &&
        require(progress.len == sizeof(Progress) && is_aligned(&progress, sizeof(double)),
                "progress must hold four doubles") &&
        parse_program(&recipe, ops, &program) &&
        parse_output(&output, &recipe, &out, &table, PyTuple_GET_SIZE(sources)))
        failures = run_sources(sources, output, out.len, &recipe, position, progress.buf);
    PyBuffer_Release(&out);
    PyBuffer_Release(&program);
    PyBuffer_Release(&table);
    PyBuffer_Release(&progress);
    return failures;
}

static PyObject *jpeg_size(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer data;
    double max_pixels;
    if (!PyArg_ParseTuple(arguments, "y*d", &data, &max_pixels))
        return NULL;
    Jpeg jpeg;
    PyObject *size;
    /* This takes microseconds: letting go of the GIL would cost more. */
    if (jpeg_open(&jpeg, data.buf, (size_t)data.len, max_pixels) == DONE) {
        size = Py_BuildValue("II", jpeg.info.image_width, jpeg.info.image_height);
        jpeg_close(&jpeg);
    } else {
        size = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&data);
    return size;
}

static PyObject *recolour(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer pixels, out;
    Recolouring how;
    int kind, *luma = how.luma;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "y*w*if(iii)s", &pixels, &out, &kind, &how.amount, &luma[0],
                          &luma[1], &luma[2], &name))
        return NULL;
    const Simd *simd = find_simd(name);
    bool valid = require(simd, "this processor does not have that instruction set") &&
                 require(pixels.len == out.len && out.len % 3 == 0, "out does not suit the pixels") &&
                 require(kind >= 0 && kind < RECOLOUR_COUNT && how.amount >= 0 && how.amount <= 1e6f &&
                             luma[0] >= 0 && luma[1] >= 0 && luma[2] >= 0 &&
                             (int64_t)luma[0] + luma[1] + luma[2] <= 65536,
                         "an argument is out of range");
    if (valid) {
        how.kind = kind;
        Py_BEGIN_ALLOW_THREADS
        simd->recolour(out.buf, pixels.buf, (size_t)out.len / 3, how);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&out);
    return valid ? Py_NewRef(Py_None) : NULL;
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

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, NULL},
    {"jpeg_size", jpeg_size, METH_VARARGS, NULL},
    {"recolour", recolour, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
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
