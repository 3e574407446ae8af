/* NumPy's .npy files: versions 1 to 3, C or Fortran order, either byte order. */
#ifndef OPCTL_IO_NPY_H
#define OPCTL_IO_NPY_H

#include <opd/tensor.h>

/* The tensor is contiguous or column-major, as the file is, and is for opd_tensor_free(). */
opd_status npy_read(FILE *file, opd_tensor *tensor, opd_error *error);

/* Writes any view: in Fortran order if its format is column-major, and else in C order. NumPy has
 * no bfloat16, so that becomes float32. The caller checks the stream when it closes it. */
opd_status npy_write(FILE *file, const opd_tensor *tensor, opd_error *error);

#endif
