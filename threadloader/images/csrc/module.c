/* The Python face of the kernel: checks the arguments, then works without the GIL.
   kernel.py is its only caller, and _kernel.pyi describes the functions.
   It keeps to the stable ABI of Python 3.11, so that one wheel serves every later release. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "arguments.h"
#include "files.h"
#include "jpeg.h"
#include "plan.h"
#include "sample.h"

#define TINY_PIXELS (32 * 32)

typedef struct {
    Source source;
    Py_buffer view; /* keeps the source's memory alive and in place */
    Status status;
} Item;

static const Simd *(*const SIMDS[])(void) = {simd_avx512, simd_avx2, simd_neon, simd_scalar};
#define SIMD_COUNT (sizeof SIMDS / sizeof *SIMDS)

static const Simd *find_simd(const char *name)
{
    for (size_t i = 0; i < SIMD_COUNT; i++) {
        const Simd *simd = SIMDS[i]();
        if (simd && strcmp(simd->name, name) == 0)
            return simd;
    }
    return NULL;
}

/* Bytes cannot change, so they may be read without the GIL once they are checked. */
static bool parse_ops(Program *program, PyObject *bytes)
{
    if (!require(PyBytes_Check(bytes), "a program must be bytes"))
        return false;
    size_t size = (size_t)PyBytes_Size(bytes);
    const void *start = PyBytes_AsString(bytes);
    if (!require(size % sizeof(Op) == 0 && (uintptr_t)start % _Alignof(Op) == 0,
                 "a program has the wrong length"))
        return false;
    *program = (Program){start, (const Op *)start + size / sizeof(Op)};
    return true;
}

static bool parse_program(Program *program, PyObject *bytes, Progress *progress)
{
    if (!parse_ops(program, bytes) ||
        !require(program_is_valid(*program), "a program has an argument out of range"))
        return false;
    progress->opcodes = (uint32_t)progress->opcodes | opcodes_in(*program);
    return true;
}

static bool parse_scanlines(Scanlines *lines, Py_buffer *view, PyObject *tuple)
{
    int width, channels;
    if (!PyArg_ParseTuple(tuple, "y*ii", view, &width, &channels) ||
        !require(is_side(width) && (channels == 1 || channels == 3 || channels == 4),
                 "scanlines must have a width, and 1, 3 or 4 channels"))
        return false;
    Py_ssize_t stride = (Py_ssize_t)width * channels + 1, height = view->len / stride;
    *lines = (Scanlines){view->buf, width, (int)height, channels};
    return require(view->len % stride == 0 && is_side((double)height), "scanlines must be whole");
}

static bool parse_source(Item *item, PyObject *object)
{
    Py_buffer *view = &item->view;
    if (PyTuple_Check(object))
        return parse_scanlines(&item->source.lines, view, object);
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO))
        return false;
    if (!require(!view->format || strcmp(view->format, "B") == 0, "a source must hold uint8"))
        return false;
    if (view->ndim == 1 && PyBuffer_IsContiguous(view, 'C')) {
        item->source = (Source){.is_jpeg = true, .data = view->buf, .size = view->len};
        return true;
    }
    Py_ssize_t channels = view->ndim == 3 ? view->shape[2] : view->ndim == 2;
    if (!require((channels == 1 || channels == 3 || channels == 4) && view->strides &&
                     view->shape[0] <= MAX_SIDE && view->shape[1] <= MAX_SIDE,
                 "a source must be bytes, or pixels of 1, 3 or 4 channels"))
        return false;
    const Py_ssize_t *strides = view->strides, channel = channels > 1 ? strides[2] : 0;
    item->source = (Source){
        .data = view->buf,
        .width = (int)view->shape[1],
        .height = (int)view->shape[0],
        .strides = {strides[0], strides[1], channel},
        .is_padded = channels == PIXEL_BYTES && strides[1] == PIXEL_BYTES && channel == 1,
    };
    return true;
}

static bool parse_output(Output *output, Recipe *recipe, const Py_buffer *out,
                         const Py_buffer *table, Py_ssize_t count)
{
    Py_ssize_t bytes = table->len / (3 * 256);
    if (!require(table->len == bytes * 3 * 256 &&
                     (bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8),
                 "table must hold 3 x 256 values of 1, 2, 4 or 8 bytes"))
        return false;
    if (!require(out->ndim == 3 || out->ndim == 4, "out must have 3 or 4 dimensions"))
        return false;
    const Py_ssize_t *shape = out->shape + out->ndim - 3, *plane = shape + !output->channels_last;
    const Py_ssize_t channels = shape[output->channels_last ? 2 : 0];
    if (!require(is_side((double)plane[0]) && is_side((double)plane[1]), "out has a bad size"))
        return false;
    recipe->height = (int)plane[0], recipe->width = (int)plane[1];
    output->channels = (int)channels;
    output->values = out->buf;
    output->table = table->buf;
    output->value_bytes = (int)bytes;
    uint8_t changes = bytes != 1;
    for (int i = 0; i < 3 * 256; i++)
        changes |= ((const uint8_t *)table->buf)[i] ^ (uint8_t)i;
    output->is_identity = !changes;
    return require(is_aligned(out, bytes) && is_aligned(table, bytes), "out or table is unaligned") &&
           require(channels == 1 || channels == 3 || (channels == 4 && output->is_identity),
                   "channels must be 1 or 3, or 4 with the identity table") &&
           require((double)channels * bytes * recipe->width * recipe->height * count ==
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

/* Handing the GIL over and winning it back costs more than a digit or an icon does. */
static bool is_tiny_work(const Source *source, const Recipe *recipe)
{
    return !source->is_jpeg && !source->lines.data &&
           (double)source->width * source->height <= TINY_PIXELS &&
           (double)recipe->width * recipe->height <= TINY_PIXELS;
}

static PyObject *run_sources(PyObject *sources, PyObject *programs, Output output,
                             Py_ssize_t out_bytes, const Recipe *recipe, Progress *progress)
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
        else if (!parse_program(&item->source.program, program, progress))
            break;
    }
    PyObject *failures = NULL;
    if (parsed == count) {
        bool is_tiny = count == 1 && is_tiny_work(&items->source, recipe);
        PyThreadState *thread = is_tiny ? NULL : PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < count; i++) {
            items[i].status = make_sample(&output, &items[i].source, recipe, &progress->timing);
            output.values = (char *)output.values + out_bytes / count;
        }
        if (thread)
            PyEval_RestoreThread(thread);
        failures = list_failures(items, count);
    }
    for (Py_ssize_t i = 0; i < count; i++)
        PyBuffer_Release(&items[i].view);
    PyMem_Free(items);
    return failures;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *sources, *programs, *array, *failures = NULL;
    Py_buffer out = {0}, table, progress;
    Recipe recipe;
    int channels_last, is_large, reduced_decode;
    const char *simd;
    if (!PyArg_ParseTuple(arguments, "O!O!Oppy*dpsw*", &PyTuple_Type, &sources, &PyTuple_Type,
                          &programs, &array, &channels_last, &is_large, &table,
                          &recipe.max_pixels, &reduced_decode, &simd, &progress))
        return NULL;
    Output output = {.channels_last = channels_last, .is_large = is_large};
    recipe.reduced_decode = reduced_decode;
    recipe.simd = find_simd(simd);
    Py_ssize_t count = PyTuple_Size(sources);
    if (require(recipe.simd, "this processor does not have that instruction set") &&
        is_progress(&progress) &&
        require(PyTuple_Size(programs) == count, "each source needs a program") &&
        PyObject_GetBuffer(array, &out, PyBUF_CONTIG) == 0 &&
        parse_output(&output, &recipe, &out, &table, count))
        failures = run_sources(sources, programs, output, out.len, &recipe, progress.buf);
    PyBuffer_Release(&out);
    PyBuffer_Release(&table);
    PyBuffer_Release(&progress);
    return failures;
}

/* A failed call leaves its exception set, and the draw goes on to no purpose. */
static double call_exp(void *function, double power)
{
    PyObject *result = PyErr_Occurred() ? NULL : PyObject_CallFunction(function, "d", power);
    double value = result ? PyFloat_AsDouble(result) : 1;
    Py_XDECREF(result);
    return value;
}

/* A converter for PyArg_ParseTuple. None stands for the state of a plan that draws nothing. */
static int parse_state(PyObject *object, Py_buffer *view)
{
    if (object == Py_None)
        return true;
    if (PyObject_GetBuffer(object, view, PyBUF_WRITABLE))
        return false;
    return require(view->len >= (Py_ssize_t)sizeof(Twister) && is_aligned(view, 8) &&
                       twister_is_valid(view->buf),
                   "that is not the state of torch's generator");
}

static PyObject *draw(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *code, *function, *result = NULL;
    Py_buffer state = {0};
    Draws draws = {.exp = call_exp};
    Program plan;
    Drawn drawn;
    if (PyArg_ParseTuple(arguments, "O(ii)O&iO", &code, &drawn.width, &drawn.height, parse_state,
                         &state, &draws.flavour, &function) &&
        parse_ops(&plan, code)) {
        draws.twister = state.buf, draws.context = function;
        Status status = draw_program(&drawn, plan, &draws);
        if (status == CROP_TOO_LARGE || status == BAD_SIZE)
            result = PyErr_Occurred() ? NULL : PyLong_FromLong(status);
        else if (!PyErr_Occurred() && require(status == DONE, "a plan is malformed"))
            result = Py_BuildValue("y#(ii)I", drawn.ops, (Py_ssize_t)(drawn.count * sizeof(Op)),
                                   drawn.width, drawn.height,
                                   opcodes_in((Program){drawn.ops, drawn.ops + drawn.count}));
    }
    PyBuffer_Release(&state);
    return result;
}

static PyObject *uniform(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *result = NULL;
    Py_buffer state = {0};
    int flavour;
    float low, high;
    if (PyArg_ParseTuple(arguments, "O&iff", parse_state, &state, &flavour, &low, &high) &&
        require(state.buf, "it needs a state"))
        result = PyFloat_FromDouble(twister_uniform(state.buf, flavour, low, high));
    PyBuffer_Release(&state);
    return result;
}

static PyObject *up_to(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *result = NULL;
    Py_buffer state = {0};
    int most;
    if (PyArg_ParseTuple(arguments, "O&i", parse_state, &state, &most) &&
        require(state.buf && most >= 0 && most < MOST_RANGE, "it needs a state and a small range"))
        result = PyLong_FromLong(twister_up_to(state.buf, most));
    PyBuffer_Release(&state);
    return result;
}

static PyObject *seed(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *result = NULL;
    Py_buffer state = {0};
    unsigned long long value;
    if (PyArg_ParseTuple(arguments, "O&K", parse_state, &state, &value) &&
        require(state.buf, "it needs a state")) {
        memset(state.buf, 0, (size_t)state.len); /* with the normal values that torch keeps there */
        twister_seed(state.buf, value);
        result = Py_NewRef(Py_None);
    }
    PyBuffer_Release(&state);
    return result;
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

static PyObject *decode_progressive(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer data, out;
    if (!PyArg_ParseTuple(arguments, "y*w*", &data, &out))
        return NULL;
    bool is_done = false;
    Py_BEGIN_ALLOW_THREADS
    Jpeg jpeg;
    if (jpeg_open(&jpeg, data.buf, (size_t)data.len, (double)out.len) == DONE) {
        is_done = jpeg_decode_progressive(&jpeg, out.buf, (size_t)out.len);
        jpeg_close(&jpeg);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return PyBool_FromLong(is_done);
}

static PyObject *join_png_chunks(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_buffer file, out;
    Py_ssize_t start;
    size_t length = 0, end = 0;
    if (!PyArg_ParseTuple(arguments, "y*nw*", &file, &start, &out))
        return NULL;
    bool valid = require(start >= 0 && out.len >= file.len, "out must be as long as the file");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        length = png_join_chunks(file.buf, (size_t)file.len, (size_t)start, out.buf, &end);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return valid ? Py_BuildValue("nn", (Py_ssize_t)length, (Py_ssize_t)end) : NULL;
}

static PyObject *unfilter(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *tuple;
    Py_buffer view = {0}, out;
    Scanlines lines;
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyTuple_Type, &tuple, &out))
        return NULL;
    bool valid = parse_scanlines(&lines, &view, tuple);
    const size_t size = valid ? (size_t)lines.width * lines.channels : 0;
    uint8_t *rows = NULL;
    valid = valid && require((size_t)out.len == size * lines.height, "out has the wrong size");
    if (valid && (rows = calloc(2, png_row_room(lines.width, lines.channels)))) {
        const size_t room = png_row_room(lines.width, lines.channels);
        Py_BEGIN_ALLOW_THREADS
        for (int y = 0; y < lines.height && valid; y++) {
            uint8_t *row = rows + (y & 1) * room;
            valid = png_unfilter(row, rows + (~y & 1) * room, &lines, y, lines.width);
            memcpy((uint8_t *)out.buf + y * size, row, size);
        }
        Py_END_ALLOW_THREADS
        require(valid, "a row has an unknown filter");
    } else if (valid) {
        PyErr_NoMemory();
    }
    free(rows);
    PyBuffer_Release(&view);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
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
    {"draw", draw, METH_VARARGS, NULL},
    {"uniform", uniform, METH_VARARGS, NULL},
    {"up_to", up_to, METH_VARARGS, NULL},
    {"seed", seed, METH_VARARGS, NULL},
    {"open_jpegs", open_jpegs, METH_VARARGS, NULL},
    {"jpeg_size", jpeg_size, METH_VARARGS, NULL},
    {"decode_progressive", decode_progressive, METH_VARARGS, NULL},
    {"join_png_chunks", join_png_chunks, METH_VARARGS, NULL},
    {"unfilter", unfilter, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
    {"stat_files", stat_files, METH_O, NULL},
    {"read_whole_file", read_whole_file, METH_VARARGS, NULL},
    {"own_decoder_agrees", own_decoder_agrees, METH_NOARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, (void *)add_contents_type},
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernel",
    .m_size = sizeof(PyObject *),
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
