/* Checks of the arguments that come from Python. A failed one sets an exception. */
#ifndef THREADLOADER_ARGUMENTS_H
#define THREADLOADER_ARGUMENTS_H

#include <Python.h>

#include "sample.h"

static inline bool require(bool condition, const char *message)
{
    if (!condition)
        PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static inline bool is_aligned(const Py_buffer *view, size_t alignment)
{
    return view->len == 0 || (uintptr_t)view->buf % alignment == 0;
}

static inline bool is_progress(const Py_buffer *view)
{
    const Progress *progress = view->buf;
    return require(view->len == sizeof *progress && is_aligned(view, sizeof(double)) &&
                       progress->opcodes >= 0 && progress->opcodes <= UINT32_MAX,
                   "that is not a Progress");
}

#endif
