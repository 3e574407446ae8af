/* Puts any view on the wire in as few bytes as its own axis order allows. */
#include "client/libopd/message.h"

#include "proto/tensor/copy.h"

#include <inttypes.h>
#include <string.h>

/* The view with each broadcast axis cut to one element. */
static opd_tensor distinct_elements(const opd_tensor *tensor)
{
    opd_tensor distinct = *tensor;

    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->strides[axis] == 0 && tensor->shape[axis] > 1) {
            distinct.shape[axis] = 1;
        }
    }
    return distinct;
}

static bool lies_inside(const opd_tensor *tensor, int inner, int outer)
{
    int64_t difference = imaxabs(tensor->strides[outer]) - imaxabs(tensor->strides[inner]);

    return difference > 0 || (difference == 0 && inner > outer);
}

/* The same axis order without gaps. Axes of size 1 get stride 0, which restores a broadcast. */
static opd_tensor without_gaps(const opd_tensor *tensor)
{
    opd_tensor packed = *tensor;

    for (int axis = 0; axis < tensor->rank; axis++) {
        packed.strides[axis] = tensor->shape[axis] > 1;
        for (int other = 0; other < tensor->rank && packed.strides[axis] > 0; other++) {
            if (tensor->shape[other] > 1 && lies_inside(tensor, other, axis)) {
                packed.strides[axis] *= tensor->shape[other];
            }
        }
    }
    return packed;
}

static void pack_layout(struct pack *pack, const opd_tensor *tensor, opd_format format)
{
    pack_string(pack, "dtype", opd_dtype_name(tensor->dtype));
    pack_ints(pack, "shape", (size_t)tensor->rank, tensor->shape);
    if (opd_tensor_is_dense(tensor, format)) {
        pack_string(pack, "format", opd_format_name(format));
    } else {
        pack_ints(pack, "strides", (size_t)tensor->rank, tensor->strides);
    }
}

static void pack_span(struct pack *pack, const opd_tensor *tensor, bool with_data)
{
    int64_t element = (int64_t)opd_dtype_size(tensor->dtype);
    int64_t first;
    int64_t end;

    opd_tensor_span(tensor, &first, &end);
    pack_layout(pack, tensor, opd_tensor_format(tensor));
    if (first < 0) {
        pack_int(pack, "offset", -first);
    }
    size_t size = (size_t)((end - first) * element);
    void *data = with_data ? pack_bin(pack, "data", size) : NULL;
    if (data && size > 0) {
        memcpy(data, (const char *)tensor->data + first * element, size);
    }
}

static void pack_gathered(struct pack *pack, const opd_tensor *tensor, const opd_tensor *distinct,
                          bool with_data)
{
    opd_tensor packed = without_gaps(distinct);
    opd_tensor sent = *tensor;

    memcpy(sent.strides, packed.strides, sizeof sent.strides);
    /* The format is the view's: a crop to one pixel is dense in both. */
    pack_layout(pack, &sent, opd_tensor_format(tensor));
    void *data = with_data ? pack_bin(pack, "data", opd_tensor_bytes(&packed)) : NULL;
    if (data) {
        struct copy copy;

        copy_init(&copy, &packed, distinct);
        copy_run(&copy, data, distinct->data, 0, 1);
    }
}

void message_pack_tensor(struct pack *pack, const char *key, const opd_tensor *tensor,
                         bool with_data)
{
    opd_tensor distinct = distinct_elements(tensor);
    int64_t first;
    int64_t end;

    opd_tensor_span(tensor, &first, &end);
    pack_map(pack, key);
    if (end - first > opd_shape_count(distinct.rank, distinct.shape)) {
        pack_gathered(pack, tensor, &distinct, with_data);
    } else {
        pack_span(pack, tensor, with_data);
    }
    pack_end(pack);
}
