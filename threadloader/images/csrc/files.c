#define PY_SSIZE_T_CLEAN
#include "files.h"

#include "arguments.h"
#include "header.h"
#include "jpeg.h"

#define FIRST_BLOCK 4096
#define CHUNK_BYTES (1 << 20) /* of files, which then are still in the processor's cache */

typedef struct {
    PyObject *path; /* bytes, or NULL for a name that no file can have */
    FileVersion version;
    bool is_regular;
} Query;

static PyObject *answer(const Query *query)
{
    const FileVersion *v = &query->version;
    if (!query->is_regular)
        return Py_NewRef(Py_None);
    return Py_BuildValue("KKKK", v->size, v->changed_ns, v->modified_ns, v->number);
}

PyObject *stat_files(PyObject *Py_UNUSED(module), PyObject *paths)
{
    if (!PyTuple_Check(paths))
        return PyErr_Format(PyExc_TypeError, "paths must be a tuple");
    Py_ssize_t count = PyTuple_Size(paths);
    Query *queries = PyMem_Calloc((size_t)count + 1, sizeof *queries);
    if (!queries)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyUnicode_FSConverter(PyTuple_GetItem(paths, i), &queries[i].path)) {
            queries[i].path = NULL;
            PyErr_Clear(); /* whoever opens it will say what is wrong */
        }
    }
    Py_BEGIN_ALLOW_THREADS
    for (Query *query = queries; query < queries + count; query++)
        query->is_regular =
            query->path && regular_file_version(PyBytes_AsString(query->path), &query->version);
    Py_END_ALLOW_THREADS
    PyObject *answers = PyList_New(0);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = answers ? answer(&queries[i]) : NULL;
        if (!item || PyList_Append(answers, item))
            Py_CLEAR(answers);
        Py_XDECREF(item);
        Py_XDECREF(queries[i].path);
    }
    PyMem_Free(queries);
    return answers;
}

static bool read_exactly(int file, uint8_t *into, size_t size)
{
    while (size) {
        ptrdiff_t got = read_file(file, into, size);
        if (got > 0)
            into += got, size -= (size_t)got;
        else if (got == 0 || errno != EINTR)
            return false;
    }
    return true;
}

static bool read_all(const char *path, char *into, size_t size)
{
    size_t size_now;
    int file = open_regular_file(path, &size_now);
    if (file < 0)
        return false;
    bool is_whole = size_now == size && read_exactly(file, (uint8_t *)into, size);
    close_file(file);
    return is_whole;
}

PyObject *read_whole_file(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *path;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&n", PyUnicode_FSConverter, &path, &size))
        return NULL;
    PyObject *data = PyBytes_FromStringAndSize(NULL, size), *result = NULL;
    if (data) {
        bool is_whole;
        double seconds;
        Py_BEGIN_ALLOW_THREADS
        seconds = -monotonic_seconds();
        is_whole = read_all(PyBytes_AsString(path), PyBytes_AsString(data), (size_t)size);
        seconds += monotonic_seconds();
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("Od", is_whole ? data : Py_None, seconds);
    }
    Py_XDECREF(data);
    Py_DECREF(path);
    return result;
}

/* A read-only buffer that owns a file's bytes. Copying them into `bytes` would take the GIL. */
typedef struct {
    PyObject_HEAD
    uint8_t *data;
    Py_ssize_t size;
} Contents;

static int contents_buffer(PyObject *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, self, ((Contents *)self)->data, ((Contents *)self)->size, 1, flags);
}

static Py_ssize_t contents_length(PyObject *self) { return ((Contents *)self)->size; }

static void contents_free(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    free(((Contents *)self)->data);
    PyObject_Free(self);
    Py_DECREF(type);
}

int add_contents_type(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_bf_getbuffer, (void *)contents_buffer},
        {Py_sq_length, (void *)contents_length},
        {Py_tp_dealloc, (void *)contents_free},
        {0, NULL},
    };
    static PyType_Spec spec = {"threadloader.images._kernel.Contents", sizeof(Contents), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    PyObject **type = PyModule_GetState(module);
    return (*type = PyType_FromSpec(&spec)) ? 0 : -1;
}

typedef struct {
    PyObject *name;  /* bytes, or NULL unless it is a path that a file can have */
    PyObject *given; /* the file's bytes, or NULL */
    const char *path;
    int handle; /* of a file that the caller has open, or -1 */
    uint8_t *data; /* from malloc, unless they were given */
    size_t size;
    Header header;
} Opening;

/* Other formats, and larger files, are left unread beyond their first block. */
static uint8_t *read_jpeg(int file, size_t size, size_t most_bytes)
{
    size_t head = size < FIRST_BLOCK ? size : FIRST_BLOCK;
    uint8_t *data = head && size <= most_bytes ? malloc(size) : NULL;
    if (data && !(read_exactly(file, data, head) && starts_like_jpeg(data, head) &&
                  read_exactly(file, data + head, size - head))) {
        free(data);
        data = NULL;
    }
    return data;
}

static void read_source(Opening *file, size_t most_bytes)
{
    int descriptor;
    if (file->path && (descriptor = open_regular_file(file->path, &file->size)) >= 0) {
        file->data = read_jpeg(descriptor, file->size, most_bytes);
        close_file(descriptor);
    } else if (file->handle >= 0 &&
               (descriptor = borrow_unread_file(file->handle, &file->size)) >= 0) {
        file->data = read_jpeg(descriptor, file->size, most_bytes);
        give_back_file(descriptor);
    }
}

static Py_ssize_t open_some(Opening *files, Py_ssize_t count, size_t most_bytes, Progress *progress)
{
    Py_ssize_t done = 0;
    for (size_t total = 0; done < count && total < CHUNK_BYTES; done++) {
        Opening *file = &files[done];
        progress->current = (double)done;
        double start = monotonic_seconds();
        read_source(file, most_bytes);
        double read = monotonic_seconds();
        if (file->data) {
            file->header = plain_header(file->data, file->size);
            total += file->size;
        }
        progress->timing.read += read - start;
        progress->timing.decode += monotonic_seconds() - read;
    }
    progress->current = 0;
    return done;
}

static PyObject *opened(Opening *file, PyTypeObject *contents_type)
{
    if (!file->data)
        return Py_NewRef(Py_None);
    const Header *h = &file->header;
    PyObject *data = file->given ? Py_NewRef(file->given) : PyType_GenericAlloc(contents_type, 0);
    if (data && !file->given) {
        ((Contents *)data)->data = file->data, ((Contents *)data)->size = (Py_ssize_t)file->size;
        file->data = NULL;
    }
    const char *mode = h->channels == 3 ? "RGB" : h->channels ? "L" : NULL;
    return Py_BuildValue("Nz(ii)nN", data, mode, h->width, h->height, (Py_ssize_t)h->length,
                         PyBool_FromLong(h->has_tags));
}

PyObject *open_jpegs(PyObject *module, PyObject *arguments)
{
    PyObject *sources, *results = NULL;
    Py_ssize_t most_bytes, done = 0;
    Py_buffer progress;
    if (!PyArg_ParseTuple(arguments, "O!nw*", &PyTuple_Type, &sources, &most_bytes, &progress))
        return NULL;
    Py_ssize_t count = PyTuple_Size(sources);
    Opening *files = PyMem_Calloc((size_t)count + 1, sizeof *files);
    if (!files) {
        PyErr_NoMemory();
    } else if (is_progress(&progress)) {
        for (Opening *file = files; file < files + count; file++) {
            PyObject *source = PyTuple_GetItem(sources, file - files);
            file->handle = -1;
            if (PyBytes_Check(source)) {
                file->given = source;
                file->data = (uint8_t *)PyBytes_AsString(source);
                file->size = (size_t)PyBytes_Size(source);
            } else if (PyUnicode_Check(source) && PyUnicode_FSConverter(source, &file->name)) {
                file->path = PyBytes_AsString(file->name);
            } else if (!(PyTuple_Check(source) && PyArg_ParseTuple(source, "i", &file->handle))) {
                file->name = NULL;
                PyErr_Clear(); /* whoever opens it will say what is wrong */
            }
        }
        Py_BEGIN_ALLOW_THREADS
        done = open_some(files, count, (size_t)most_bytes, progress.buf);
        Py_END_ALLOW_THREADS
        PyTypeObject **type = PyModule_GetState(module);
        results = PyList_New(done);
        for (Py_ssize_t i = 0; i < count; i++) {
            PyObject *item = results && i < done ? opened(&files[i], *type) : NULL;
            if (results && i < done && (!item || PyList_SetItem(results, i, item)))
                Py_CLEAR(results);
            if (!files[i].given)
                free(files[i].data);
            Py_XDECREF(files[i].name);
        }
    }
    PyMem_Free(files);
    PyBuffer_Release(&progress);
    return results;
}
