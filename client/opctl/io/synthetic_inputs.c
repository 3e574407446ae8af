#include "client/opctl/io/synthetic_inputs.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_BATCH = 1,
    DEFAULT_CHANNELS = 3,
    DEFAULT_SIZE = 224,
};

static opd_tensor for_port(const json_t *port, int rank, const int64_t *shape)
{
    opd_dtype dtype = opd_dtype_from_name(field_text(port, "dtype"));
    opd_format format = opd_format_from_name(field_text(port, "prefers"));
    opd_tensor tensor;
    opd_error error;

    fail_unless_ok(opd_tensor_init(&tensor, NULL, dtype ? dtype : OPD_FLOAT32, rank, shape,
                                   opd_format_fits(format, rank) ? format : OPD_CONTIGUOUS, &error),
                   &error, arena_text("input \"%s\"", field_text(port, "name")));
    return tensor;
}

opd_tensor synthetic_from_shape(const json_t *port, const char *text)
{
    int64_t shape[OPD_MAX_RANK] = {0};
    const char *last = text[0] == '[' ? "]" : "";
    const char *at = text + strlen(last);
    int rank = 0;

    errno = 0;
    while (rank < OPD_MAX_RANK && isdigit((unsigned char)*at)) {
        char *end;

        shape[rank++] = strtoll(at, &end, 10);
        at = end + strspn(end, "x, ");
    }
    if (errno != 0 || text[0] == '\0' || strcmp(at, last) != 0) {
        fail_usage("--shape is \"%s\"; expected up to %d sizes, such as 1x3x224x224", text,
                   OPD_MAX_RANK);
    }
    return for_port(port, rank, shape);
}

void synthetic_learn_sizes(json_t *sizes, const json_t *port, const opd_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++) {
        const char *name =
            json_string_value(json_array_get(json_object_get(port, "shape"), (size_t)axis));

        if (name && strcmp(name, "?") != 0) {
            const json_t *known = json_object_get(sizes, name);
            /* A name that stands for two sizes says nothing of a third axis. */
            bool agrees = !known || json_integer_value(known) == tensor->shape[axis];

            json_object_set_new(sizes, name,
                                agrees ? json_integer(tensor->shape[axis]) : json_null());
        }
    }
}

static int64_t default_size(int rank, int axis)
{
    if (axis == 0) {
        return DEFAULT_BATCH;
    }
    return axis == 1 && rank >= 3 ? DEFAULT_CHANNELS : DEFAULT_SIZE;
}

opd_tensor synthetic_from_port(const json_t *port, const json_t *sizes, const char **defaults)
{
    const json_t *declared = json_object_get(port, "shape");
    int rank = (int)json_array_size(declared);
    int64_t shape[OPD_MAX_RANK] = {0};

    if (!json_is_array(declared) || rank > OPD_MAX_RANK) {
        fail(OPD_INVALID_ARGUMENT, "the model gives input \"%s\" no shape; name one with --shape",
             field_text(port, "name"));
    }
    for (int axis = 0; axis < rank; axis++) {
        const json_t *size = json_array_get(declared, (size_t)axis);
        const char *name = json_string_value(size);

        if (!name) {
            shape[axis] = json_integer_value(size);
        } else if (json_is_integer(json_object_get(sizes, name))) {
            shape[axis] = field_int(sizes, name);
        } else {
            shape[axis] = default_size(rank, axis);
            *defaults = arena_join(*defaults, " ", arena_text("%s=%" PRId64, name, shape[axis]));
        }
    }
    return for_port(port, rank, shape);
}

/* The bits of a number from 0.5 to 1, or of any pixel. */
static uint64_t noise_bits(opd_dtype dtype, uint64_t random)
{
    switch (dtype) {
    case OPD_FLOAT32:
        return 0x3f000000 | random >> 41;
    case OPD_FLOAT16:
        return 0x3800 | random >> 54;
    case OPD_BFLOAT16:
        return 0x3f00 | random >> 57;
    case OPD_FLOAT64:
        return UINT64_C(0x3fe) << 52 | random >> 12;
    case OPD_UINT8:
    case OPD_INT8:
        return random >> 56;
    default:
        return 0;
    }
}

void synthetic_fill(opd_tensor *tensor)
{
    size_t element = opd_dtype_size(tensor->dtype);
    size_t size = opd_tensor_bytes(tensor);
    uint64_t state = 1;

    if (size > UINT32_MAX) {
        fail(OPD_TOO_LARGE, "an input of %s is past the limit of 4 GiB", bytes_text((int64_t)size));
    }
    tensor->data = arena_array(size, 1);
    for (size_t at = 0; at < size; at += element) {
        state = state * UINT64_C(6364136223846793005) + 1;
        uint64_t bits = noise_bits(tensor->dtype, state);

        memcpy((char *)tensor->data + at, &bits, element);
    }
}

opd_tensor synthetic_from_list(const char *text)
{
    json_auto_t *list = json_loads(text, 0, NULL);
    int64_t count = (int64_t)json_array_size(list);
    int64_t *integers = arena_array((size_t)count, sizeof *integers);
    float *reals = arena_array((size_t)count, sizeof *reals);
    bool numbers = json_is_array(list);
    bool whole = true;
    opd_tensor tensor;

    FOR_EACH_JSON (item, index, list) {
        numbers &= json_is_number(item);
        whole &= json_is_integer(item);
        integers[index] = json_integer_value(item);
        reals[index] = (float)json_number_value(item);
    }
    if (!numbers || opd_tensor_init(&tensor, whole ? (void *)integers : (void *)reals,
                                    whole ? OPD_INT64 : OPD_FLOAT32, 1, &count, OPD_CONTIGUOUS,
                                    NULL) != OPD_OK) {
        fail_usage("\"%s\" is no list of numbers; expected one such as [1,-1] or [1.0,2.5]", text);
    }
    return tensor;
}
