#define PY_SSIZE_T_CLEAN
#include "files.h"

#include "platform.h"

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

static bool read_all(const char *path, char *into, size_t size)
{
    size_t size_now;
    int file = open_regular_file(path, &size_now);
    if (file < 0)
        return false;
    bool is_whole = size_now == size;
    while (is_whole && size) {
        ptrdiff_t got = read_file(file, into, size);
        if (got > 0)
            into += got, size -= (size_t)got;
        else
            is_whole = got < 0 && errno == EINTR;
    }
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
