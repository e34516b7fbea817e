/* The module's functions for the cache, which ask the file system with one release of the GIL. */
#ifndef THREADLOADER_FILES_H
#define THREADLOADER_FILES_H

#include <Python.h>

PyObject *stat_files(PyObject *module, PyObject *paths);
PyObject *read_whole_file(PyObject *module, PyObject *arguments);

#endif
