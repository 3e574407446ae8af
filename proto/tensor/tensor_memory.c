/* Tensors with memory of their own, and copies between tensors. */
#include <opd/tensor.h>

#include "proto/tensor/copy.h"
#include "proto/util/text.h"

#include <stdlib.h>
#include <string.h>

enum {
    ALIGNMENT = 64,
};

/* A view may carry the format that it was taken to have, without being dense in it. */
static opd_status check_view(const opd_tensor *tensor, opd_error *error)
{
    opd_tensor view = *tensor;

    view.format = OPD_FORMAT_NONE;
    return opd_tensor_check(&view, error);
}

static opd_status check_elements(const opd_tensor *tensor, opd_error *error)
{
    opd_status status = check_view(tensor, error);

    if (status == OPD_OK && !tensor->data && opd_tensor_bytes(tensor) > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a tensor of shape %s has no data",
                        list_text(tensor->rank, tensor->shape).text);
    }
    return status;
}

static void copy_elements(const opd_tensor *to, const opd_tensor *from)
{
    struct copy copy;

    copy_init(&copy, to, from);
    copy_run(&copy, to->data, from->data, 0, 1);
}

opd_status opd_tensor_copy(const opd_tensor *to, const opd_tensor *from, opd_error *error)
{
    opd_status status = check_elements(to, error);

    if (status == OPD_OK) {
        status = check_elements(from, error);
    }
    if (status != OPD_OK) {
        return status;
    }
    if (to->dtype != from->dtype || to->rank != from->rank ||
        memcmp(to->shape, from->shape, (size_t)to->rank * sizeof *to->shape) != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "cannot copy %s %s to %s %s; dtype and shape must be the same",
                        opd_dtype_name(from->dtype), list_text(from->rank, from->shape).text,
                        opd_dtype_name(to->dtype), list_text(to->rank, to->shape).text);
    }
    copy_elements(to, from);
    return OPD_OK;
}

static opd_format chosen_format(const opd_tensor *source, opd_format format)
{
    return format == OPD_FORMAT_NONE ? opd_tensor_format(source) : format;
}

static opd_status allocate(opd_tensor *result, const opd_tensor *source, opd_format format,
                           opd_error *error)
{
    opd_tensor made;
    opd_status status = opd_tensor_init(&made, NULL, source->dtype, source->rank, source->shape,
                                        chosen_format(source, format), error);

    if (status != OPD_OK) {
        return status;
    }
    size_t bytes = opd_tensor_bytes(&made);
    if (posix_memalign(&made.data, ALIGNMENT, bytes ? bytes : 1) != 0) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "out of memory for a tensor of %zu bytes", bytes);
    }
    *result = made;
    return OPD_OK;
}

opd_status opd_tensor_empty_like(opd_tensor *result, const opd_tensor *source, opd_error *error)
{
    opd_status status = check_view(source, error);

    return status == OPD_OK ? allocate(result, source, OPD_FORMAT_NONE, error) : status;
}

opd_status opd_tensor_to(opd_tensor *result, const opd_tensor *source, opd_format format,
                         opd_error *error)
{
    opd_tensor from = *source; /* `result` may be `source` */
    opd_status status = check_elements(&from, error);

    if (status == OPD_OK) {
        status = allocate(result, &from, format, error);
    }
    if (status == OPD_OK) {
        copy_elements(result, &from);
    }
    return status;
}

opd_status opd_tensor_clone(opd_tensor *result, const opd_tensor *source, opd_error *error)
{
    return opd_tensor_to(result, source, OPD_FORMAT_NONE, error);
}

opd_status opd_tensor_contiguous(opd_tensor *result, const opd_tensor *source, opd_format format,
                                 bool *copied, opd_error *error)
{
    opd_status status = check_elements(source, error);

    *copied = false;
    if (status != OPD_OK) {
        return status;
    }
    format = chosen_format(source, format);
    if (opd_tensor_is_dense(source, format)) {
        return opd_tensor_init(result, source->data, source->dtype, source->rank, source->shape,
                               format, error);
    }
    status = opd_tensor_to(result, source, format, error);
    *copied = status == OPD_OK;
    return status;
}

void opd_tensor_free(opd_tensor *tensor)
{
    if (tensor) {
        free(tensor->data);
        tensor->data = NULL;
    }
}
