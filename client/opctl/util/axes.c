#include "client/opctl/util/axes.h"

#include "client/opctl/util/report.h"

#include <ctype.h>
#include <string.h>

struct axes {
    int count;
    int rank;                  /* of the logical tensor */
    int logical[OPD_MAX_RANK]; /* the place there of each axis */
};

static struct axes parse(const char *text)
{
    static const char letters[] = "ncdhw";
    struct axes axes = {0};

    for (int i = 0; letters[i] != '\0'; i++) {
        bool always = letters[i] == 'n' || letters[i] == 'c';
        bool found = false;

        for (int axis = 0; axis < OPD_MAX_RANK && text[axis] != '\0' && !found; axis++) {
            found = tolower((unsigned char)text[axis]) == letters[i];
            if (found) {
                axes.logical[axis] = axes.rank;
                axes.count++;
            }
        }
        axes.rank += found || always;
    }
    if (axes.count == 0 || (size_t)axes.count != strlen(text)) {
        fail_usage("\"%s\" is no order of axes; expected some of n, c, d, h and w, each once, such "
                   "as nhwc",
                   text);
    }
    return axes;
}

int axes_count(const char *text)
{
    return parse(text).count;
}

opd_tensor axes_to_logical(const opd_tensor *array, const char *text)
{
    struct axes axes = parse(text);
    opd_tensor tensor = {.data = array->data, .dtype = array->dtype, .rank = axes.rank};

    tensor.shape[0] = tensor.shape[1] = 1;
    for (int axis = 0; axis < axes.count; axis++) {
        tensor.shape[axes.logical[axis]] = array->shape[axis];
        tensor.strides[axes.logical[axis]] = array->strides[axis];
    }
    /* Strides alone would not tell that an image of one channel is channels-last. */
    opd_format meant =
        axes.logical[axes.count - 1] == 1 ? opd_format_channels_last(axes.rank) : OPD_CONTIGUOUS;
    if (opd_tensor_is_dense(&tensor, meant)) {
        (void)opd_tensor_init(&tensor, tensor.data, tensor.dtype, tensor.rank, tensor.shape, meant,
                              NULL);
    }
    return tensor;
}

bool axes_from_logical(const opd_tensor *tensor, const char *text, opd_tensor *array)
{
    struct axes axes = parse(text);

    *array = (opd_tensor){.data = tensor->data, .dtype = tensor->dtype, .rank = axes.count};
    for (int axis = 0; axis < axes.count; axis++) {
        array->shape[axis] = tensor->shape[axes.logical[axis]];
        array->strides[axis] = tensor->strides[axes.logical[axis]];
    }
    return tensor->rank == axes.rank && opd_shape_count(array->rank, array->shape) ==
                                            opd_shape_count(tensor->rank, tensor->shape);
}
