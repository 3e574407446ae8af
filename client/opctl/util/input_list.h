/* The tensors and images that a command sends, with their names. */
#ifndef OPCTL_UTIL_INPUT_LIST_H
#define OPCTL_UTIL_INPUT_LIST_H

#include <opd/tensor.h>

#include "client/opctl/util/options.h"

struct opctl_input {
    opd_tensor tensor; /* its dtype is OPD_DTYPE_NONE for one that run-op leaves out */
    const char *image; /* a file's bytes, or NULL. `tensor` is then only the shape of its pixels */
    size_t image_size;
    bool from_file;
    const char *defaults; /* the free axes that nobody gave a size, as "N=1", or empty */
};

struct opctl_inputs {
    struct words names; /* numbers, for an operator */
    struct opctl_input *items;
};

static inline const char *input_format_name(const struct opctl_input *input)
{
    return input->image ? "image" : opd_format_name(opd_tensor_format(&input->tensor));
}

#endif
