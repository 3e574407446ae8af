#include "client/opctl/io/hints.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/axes.h"
#include "client/opctl/util/report.h"
#include "proto/util/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A model that is fixed at one sample may still be fed several. */
static bool fits(const opd_tensor *tensor, const json_t *shape)
{
    bool fit = json_array_size(shape) == (size_t)tensor->rank;

    for (int axis = 0; fit && axis < tensor->rank; axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);

        fit = !json_is_integer(size) || json_integer_value(size) == tensor->shape[axis] ||
              (axis == 0 && json_integer_value(size) == 1);
    }
    return fit;
}

/* The --axes under which a tensor that does not fit the port would, or NULL. */
static const char *find_order(const json_t *port, const opd_tensor *tensor)
{
    static const char *const orders[] = {
        "cw",  "chw",  "cdhw",                           /* only the batch axis is missing */
        "wc",  "hwc",  "dhwc", "nwc",   "nhwc", "ndhwc", /* the tensor has its channels last */
        "wch", "wcdh", "nwch", "nwcdh",                  /* the model has */
        NULL,
    };
    const json_t *shape = json_object_get(port, "shape");

    if (fits(tensor, shape)) {
        return NULL;
    }
    for (const char *const *order = orders; *order; order++) {
        if (axes_count(*order) == tensor->rank) {
            opd_tensor logical = axes_to_logical(tensor, *order);

            if (fits(&logical, shape)) {
                return *order;
            }
        }
    }
    return NULL;
}

const char *hint_for_model(const struct opctl_inputs *inputs, const struct cli *cli,
                           const json_t *ports)
{
    for (size_t i = 0; i < inputs->names.count; i++) {
        const json_t *port = json_array_get(ports, i);
        const opd_tensor *tensor = &inputs->items[i].tensor;
        const char *dtype = field_text(port, "dtype");

        if (!inputs->items[i].from_file || inputs->items[i].image) {
            continue;
        }
        if (dtype[0] != '\0' && opd_dtype_from_name(dtype) != tensor->dtype) {
            return arena_text("save the file as %s", dtype);
        }
        const char *order = find_order(port, tensor);
        if (order && !option_is_set(cli->options, OPTION_AXES)) {
            bool alone = inputs->names.count == 1;

            return arena_text("to send this file so, add --axes %s%s%s",
                              alone ? "" : inputs->names.items[i], alone ? "" : "=", order);
        }
    }
    return NULL;
}

void check_shape_order(const json_t *port, const opd_tensor *tensor)
{
    const char *order = find_order(port, tensor);
    const char *sizes = "";

    if (!order) {
        return;
    }
    opd_tensor logical = axes_to_logical(tensor, order);
    for (int axis = 0; axis < logical.rank; axis++) {
        sizes = arena_join(sizes, "x", arena_text("%" PRId64, logical.shape[axis]));
    }
    fail(OPD_INVALID_ARGUMENT,
         "input \"%s\": shape %s does not fit %s; give the model's axes in its order: --shape %s",
         field_text(port, "name"), list_text(tensor->rank, tensor->shape).text,
         field_shape(port, "shape"), sizes);
}

static int64_t group_of(const struct options *options)
{
    static const char key[] = "group=";
    const struct words *attributes = &options->values[OPTION_ATTR];

    for (size_t i = 0; i < attributes->count; i++) {
        if (strncmp(attributes->items[i], key, strlen(key)) == 0) {
            return strtoll(attributes->items[i] + strlen(key), NULL, 10);
        }
    }
    return 1;
}

/* The channels that an operator's second input asks of its first, or 0 if it does not tell. */
static int64_t channels_of(const struct cli *cli, const opd_tensor *second)
{
    const char *op = cli->subject;
    int64_t channels = 0;

    if (strcmp(op, "Conv") == 0 && second->rank > 1) {
        bool overflows =
            __builtin_mul_overflow(second->shape[1], group_of(cli->options), &channels);

        return overflows ? 0 : channels;
    }
    if (second->rank > 0 &&
        (strcmp(op, "ConvTranspose") == 0 || strcmp(op, "BatchNormalization") == 0 ||
         strcmp(op, "InstanceNormalization") == 0)) {
        channels = second->shape[0];
    }
    return channels;
}

const char *hint_for_operator(const struct opctl_inputs *inputs, const struct cli *cli)
{
    static const char *const orders[OPD_MAX_RANK + 1] = {[3] = "nwc", "nhwc", "ndhwc"};

    if (inputs->names.count < 2 || option_is_set(cli->options, OPTION_AXES)) {
        return NULL;
    }
    const opd_tensor *first = &inputs->items[0].tensor;
    const opd_tensor *second = &inputs->items[1].tensor;
    int64_t channels = channels_of(cli, second);
    if (!orders[first->rank] || (second->rank != 1 && second->rank != first->rank) ||
        channels <= 0 || first->shape[1] == channels || first->shape[first->rank - 1] != channels) {
        return NULL;
    }
    return arena_text("input 0 seems to have its channels last; to send it so, add --axes 0=%s",
                      orders[first->rank]);
}
