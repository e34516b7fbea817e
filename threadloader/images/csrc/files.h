/* The module's functions that ask the file system, each with one release of the GIL. */
#ifndef THREADLOADER_FILES_H
#define THREADLOADER_FILES_H

#include <Python.h>

/* The module's state is the type in which open_jpegs returns what it has read. */
int add_contents_type(PyObject *module);

PyObject *open_jpegs(PyObject *module, PyObject *arguments);
PyObject *stat_files(PyObject *module, PyObject *paths);
PyObject *read_whole_file(PyObject *module, PyObject *arguments);

#endif
