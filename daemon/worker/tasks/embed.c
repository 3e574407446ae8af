/* A sample's embedding, scaled to length 1 so that a dot product is a cosine. */
#include <math.h>
#include <string.h>

#include "daemon/base/memory.h"
#include "daemon/worker/tasks/task_sample.h"
#include "proto/messages/request_check.h"
#include "proto/util/text.h"

opd_status embed_sample(const struct task_sample *sample, struct pack *results, opd_error *error)
{
    const struct output_view *output = &sample->outputs[sample->options->output];
    bool is_vector = shape_has_classes(output->rank, output->shape);
    /* Of a transformer's tokens, the first is the class token. */
    int axis = is_vector ? 1 : 2;
    opd_tensor tensor;

    if ((!is_vector && (output->rank != 3 || output->shape[1] == 0)) ||
        output->shape[0] != sample->rows) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "embed needs an output of shape [N,D] or [N,T,D], and \"%.200s\" has shape %s",
            output->name, list_text(output->rank, output->shape).text);
    }
    if (opd_tensor_init(&tensor, NULL, OPD_FLOAT32, 1, &output->shape[axis], OPD_CONTIGUOUS,
                        error)) {
        return error->status;
    }
    const float *values = view_at(output, sample->row, 0);
    int64_t stride = output->strides[axis];
    double squares = 0;
    for (int64_t i = 0; i < tensor.shape[0]; i++) {
        squares += (double)values[i * stride] * values[i * stride];
    }
    double length = squares == 0 ? 1 : sqrt(squares);
    char *to = pack_dense_tensor(results, NULL, &tensor);
    for (int64_t i = 0; to && i < tensor.shape[0]; i++) {
        float value = (float)(values[i * stride] / length);

        memcpy(to + (size_t)i * sizeof value, &value, sizeof value);
    }
    return to ? OPD_OK : FAIL_NO_MEMORY(error);
}
