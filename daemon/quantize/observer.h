/* Runs a model for some of its inner tensors, in place of its outputs. */
#ifndef QUANTIZE_OBSERVER_H
#define QUANTIZE_OBSERVER_H

#include "daemon/engine/model/model.h"

/* The values belong to another reading of the file, or of one with the same names. After a success
 * call model_free(). */
opd_status observer_load(struct model **model, struct engine *engine, const char *path,
                         struct value *const *values, size_t count, opd_error *error);

/* Gets the tensor of values[index], contiguous, which lasts for the call. False: out of memory. */
typedef bool tensor_visitor(void *context, size_t index, const opd_tensor *tensor);

/* Tensors that are not float32 are passed over. */
opd_status observer_run(struct model *model, const opd_tensor *inputs, tensor_visitor *visit,
                        void *context, opd_error *error);

#endif
