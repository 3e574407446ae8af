#include "daemon/engine/graph/sequence.h"

#include <inttypes.h>
#include <string.h>

#include "daemon/base/size.h"
#include "proto/util/text.h"

enum {
    OPSET = 13 /* of the operators that these are made of */
};

/* One node being computed. */
struct sequence_call {
    struct value_backend *backend;
    const struct node *node;
    const char *name; /* of its output */
    struct value *const *inputs;
    opd_error *error;
};

opd_status value_check_kind(const struct value *value, enum value_kind kind, opd_error *error)
{
    static const char *const names[] = {"a tensor", "a sequence", "an empty optional value"};

    return value->kind == kind
               ? OPD_OK
               : OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%.200s\" is %s; expected %s",
                          value->base.name, names[value->kind], names[kind]);
}

opd_status axis_normalize(int64_t *axis, int rank, opd_error *error)
{
    if (*axis < -rank || *axis >= rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "axis %" PRId64 " is out of range for a rank of %d", *axis, rank);
    }
    *axis += *axis < 0 ? rank : 0;
    return OPD_OK;
}

static opd_status read_numbers(const struct value_backend *backend, struct value *value,
                               opd_dtype dtype, opd_tensor *tensor, opd_error *error)
{
    opd_status status = value_check_kind(value, VALUE_TENSOR, error);

    if (status) {
        return status;
    }
    if (value->base.dtype != dtype && (dtype == OPD_BOOL || value->base.dtype != OPD_INT32)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "\"%.200s\" is %s; expected %s",
                        value->base.name, opd_dtype_name(value->base.dtype), opd_dtype_name(dtype));
    }
    return backend->read(value, tensor, error);
}

/* `index` is along axis 0. */
static int64_t number_at(const opd_tensor *tensor, int64_t index)
{
    int64_t offset = index * tensor->strides[0];

    return tensor->dtype == OPD_BOOL    ? ((const uint8_t *)tensor->data)[offset] != 0
           : tensor->dtype == OPD_INT32 ? ((const int32_t *)tensor->data)[offset]
                                        : ((const int64_t *)tensor->data)[offset];
}

opd_status value_read_scalar(const struct value_backend *backend, struct value *value,
                             opd_dtype dtype, int64_t *number, opd_error *error)
{
    opd_tensor tensor;
    opd_status status = read_numbers(backend, value, dtype, &tensor, error);

    if (status) {
        return status;
    }
    if (opd_shape_count(tensor.rank, tensor.shape) != 1) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "\"%.200s\" has the shape %s; expected one element", value->base.name,
                        list_text(tensor.rank, tensor.shape).text);
    }
    *number = number_at(&tensor, 0);
    return OPD_OK;
}

struct value *value_new_scalar(struct value_backend *backend, const char *name, opd_dtype dtype,
                               int rank, int64_t number, opd_error *error)
{
    uint8_t truth = number != 0;
    opd_tensor elements = {.data = dtype == OPD_BOOL ? (void *)&truth : &number,
                           .dtype = dtype,
                           .rank = rank,
                           .shape = {1}};

    return backend->new_tensor(backend, name, &elements, error);
}

static struct value *optional_input(const struct sequence_call *call, size_t index)
{
    return index < call->node->base.input_count ? call->inputs[index] : NULL;
}

/* ---- The plugins' operators ---- */

/* `attribute` points into the node's own list, or is NULL. */
static struct value *apply(const struct sequence_call *call, const char *op,
                           const opd_attribute *const *attribute, struct value *const *inputs,
                           size_t count)
{
    struct node node = *call->node;
    struct value *output;

    node.declaration = registry_find(call->backend->registry, "", op, OPSET);
    if (!node.declaration) {
        opd_error_set(call->error, OPD_UNSUPPORTED, "no plugin declares %s", op);
        return NULL;
    }
    node.base.declaration = &node.declaration->table;
    node.base.op = op;
    node.base.opset = OPSET;
    node.base.input_count = count;
    node.base.attributes = attribute;
    node.base.attribute_count = attribute != NULL;
    return call->backend->apply(call->backend, &node, inputs, &output, call->error) ? NULL : output;
}

/* The inputs after the first are lists of one number. */
static struct value *apply_with(const struct sequence_call *call, const char *op,
                                struct value *tensor, const int64_t *numbers, size_t count)
{
    struct value *inputs[4] = {tensor};
    size_t made = 0;

    while (made < count &&
           (inputs[made + 1] = value_new_scalar(call->backend, call->name, OPD_INT64, 1,
                                                numbers[made], call->error))) {
        made++;
    }
    struct value *output = made == count ? apply(call, op, NULL, inputs, count + 1) : NULL;
    for (; made > 0; made--) {
        call->backend->release(call->backend, inputs[made]);
    }
    return output;
}

/* ---- Lists ---- */

static struct value *new_sequence(const struct sequence_call *call, size_t count)
{
    if (count > MAX_SEQUENCE_LENGTH) {
        opd_error_set(call->error, OPD_TOO_LARGE,
                      "a sequence of %zu tensors passes the limit of %d", count,
                      MAX_SEQUENCE_LENGTH);
        return NULL;
    }
    return call->backend->new_sequence(call->backend, call->name, count, call->error);
}

/* A sequence like `old`, with other items in place of the `removed` ones at `position`. */
static struct value *splice(const struct sequence_call *call, const struct value *old,
                            size_t position, size_t removed, struct value *const *added,
                            size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const struct value *first = old->item_count ? old->items[0] : added[0];

        if (value_check_kind(added[i], VALUE_TENSOR, call->error)) {
            return NULL;
        }
        if (added[i]->base.dtype != first->base.dtype) {
            opd_error_set(call->error, OPD_INVALID_ARGUMENT, "\"%.200s\" is %s; expected %s",
                          added[i]->base.name, opd_dtype_name(added[i]->base.dtype),
                          opd_dtype_name(first->base.dtype));
            return NULL;
        }
    }
    size_t length = old->item_count - removed + count;
    struct value *sequence = new_sequence(call, length);
    for (size_t i = 0; sequence && i < length; i++) {
        sequence->items[i] = value_retain(i < position           ? old->items[i]
                                          : i < position + count ? added[i - position]
                                                                 : old->items[i - count + removed]);
    }
    return sequence;
}

/* Gives the last position if the input is absent. To insert, there is one after the last item. */
static opd_status read_position(const struct sequence_call *call, size_t input, bool inserts,
                                size_t *position)
{
    struct value *given = optional_input(call, input);
    int64_t length = (int64_t)call->inputs[0]->item_count;
    int64_t places = length + inserts;
    int64_t number = places - 1;

    if (value_check_kind(call->inputs[0], VALUE_SEQUENCE, call->error) ||
        (given && value_read_scalar(call->backend, given, OPD_INT64, &number, call->error))) {
        return call->error->status;
    }
    if (number < -length || number >= places) {
        return OPD_FAIL(call->error, OPD_INVALID_ARGUMENT,
                        "position %" PRId64 " is out of range for a sequence of %" PRId64
                        " tensors",
                        number, length);
    }
    *position = (size_t)(number < 0 ? number + length : number);
    return OPD_OK;
}

/* ---- Between a tensor and a sequence ---- */

static struct value *cut_item(const struct sequence_call *call, int64_t start, int64_t end,
                              int64_t axis, bool squeezes)
{
    struct value *slice =
        apply_with(call, "Slice", call->inputs[0], (int64_t[]){start, end, axis}, 3);

    if (!slice || !squeezes) {
        return slice;
    }
    struct value *item = apply_with(call, "Squeeze", slice, &axis, 1);
    call->backend->release(call->backend, slice);
    return item;
}

/* A list of sizes adds up to the length. A single one is that of each part but perhaps the last. */
static opd_status count_parts(const opd_tensor *sizes, int64_t length, int64_t *count,
                              opd_error *error)
{
    bool fits = sizes->rank == 1 || (sizes->rank == 0 && number_at(sizes, 0) > 0);
    int64_t left = sizes->rank == 1 ? length : 0;

    for (int64_t i = 0; fits && sizes->rank == 1 && i < sizes->shape[0]; i++) {
        fits = number_at(sizes, i) >= 0 && number_at(sizes, i) <= left;
        left -= fits ? number_at(sizes, i) : 0;
    }
    if (!fits || left > 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected as split one positive size, or sizes that add up to %" PRId64,
                        length);
    }
    *count = sizes->rank == 1 ? sizes->shape[0]
             : length         ? (length - 1) / number_at(sizes, 0) + 1
                              : 0;
    return OPD_OK;
}

static struct value *split(const struct sequence_call *call)
{
    const opd_value *whole = &call->inputs[0]->base;
    struct value *given = optional_input(call, 1);
    opd_tensor sizes = {.data = &(int64_t){1}, .dtype = OPD_INT64};
    int64_t axis = node_int_attribute(call->node, "axis", 0);
    int64_t count = 0;
    int64_t start = 0;

    if (value_check_kind(call->inputs[0], VALUE_TENSOR, call->error) ||
        axis_normalize(&axis, whole->rank, call->error) ||
        (given && read_numbers(call->backend, given, OPD_INT64, &sizes, call->error)) ||
        count_parts(&sizes, whole->shape[axis], &count, call->error)) {
        return NULL;
    }
    bool squeezes = !given && !node_int_attribute(call->node, "keepdims", 1);
    struct value *sequence = new_sequence(call, (size_t)count);
    for (int64_t i = 0; sequence && i < count; i++) {
        int64_t end =
            i + 1 == count ? whole->shape[axis] : start + number_at(&sizes, sizes.rank ? i : 0);

        sequence->items[i] = cut_item(call, start, end, axis, squeezes);
        if (!sequence->items[i]) {
            call->backend->release(call->backend, sequence);
            return NULL;
        }
        start = end;
    }
    return sequence;
}

static struct value *concatenate(const struct sequence_call *call)
{
    const struct value *sequence = call->inputs[0];
    const opd_attribute *const *axis = call->node->base.attributes;

    if (value_check_kind(sequence, VALUE_SEQUENCE, call->error)) {
        return NULL;
    }
    if (sequence->item_count == 0) {
        opd_error_set(call->error, OPD_INVALID_ARGUMENT, "the sequence is empty");
        return NULL;
    }
    while (strcmp((*axis)->name, "axis") != 0) {
        axis++;
    }
    if (!node_int_attribute(call->node, "new_axis", 0)) {
        return apply(call, "Concat", axis, sequence->items, sequence->item_count);
    }
    struct value *parts = new_sequence(call, sequence->item_count);
    bool fine = parts;
    for (size_t i = 0; fine && i < parts->item_count; i++) {
        parts->items[i] = apply_with(call, "Unsqueeze", sequence->items[i], (*axis)->ints, 1);
        fine = parts->items[i];
    }
    struct value *whole =
        fine ? apply(call, "Concat", axis, parts->items, parts->item_count) : NULL;
    call->backend->release(call->backend, parts);
    return whole;
}

/* ---- All of them ---- */

/* An optional value that has an element is that element. */
static struct value *compute(const struct sequence_call *call)
{
    static const struct value empty = {.kind = VALUE_SEQUENCE};
    static struct value absent = {.base.name = "optional", .kind = VALUE_ABSENT};
    size_t at = 0;

    switch (node_flow_op(call->node)) {
    case FLOW_SEQUENCE_INSERT:
        return read_position(call, 2, true, &at)
                   ? NULL
                   : splice(call, call->inputs[0], at, 0, call->inputs + 1, 1);
    case FLOW_SEQUENCE_ERASE:
        return read_position(call, 1, false, &at) ? NULL
                                                  : splice(call, call->inputs[0], at, 1, NULL, 0);
    case FLOW_SEQUENCE_AT:
        return read_position(call, 1, false, &at) ? NULL : value_retain(call->inputs[0]->items[at]);
    case FLOW_SEQUENCE_LENGTH:
        return value_check_kind(call->inputs[0], VALUE_SEQUENCE, call->error)
                   ? NULL
                   : value_new_scalar(call->backend, call->name, OPD_INT64, 0,
                                      (int64_t)call->inputs[0]->item_count, call->error);
    case FLOW_SPLIT_TO_SEQUENCE:
        return split(call);
    case FLOW_CONCAT_FROM_SEQUENCE:
        return concatenate(call);
    case FLOW_OPTIONAL:
        return optional_input(call, 0) ? value_retain(call->inputs[0]) : &absent;
    case FLOW_OPTIONAL_HAS_ELEMENT:
        return value_new_scalar(call->backend, call->name, OPD_BOOL, 0,
                                optional_input(call, 0) && call->inputs[0]->kind != VALUE_ABSENT,
                                call->error);
    case FLOW_OPTIONAL_GET_ELEMENT:
        if (call->inputs[0]->kind == VALUE_ABSENT) {
            opd_error_set(call->error, OPD_INVALID_ARGUMENT, "the optional value is empty");
            return NULL;
        }
        return value_retain(call->inputs[0]);
    default: /* SequenceConstruct and SequenceEmpty */
        return splice(call, &empty, 0, 0, call->inputs, call->node->base.input_count);
    }
}

opd_status sequence_apply(struct value_backend *backend, const struct node *node,
                          struct value *const *inputs, struct value **output, opd_error *error)
{
    struct sequence_call call = {backend, node, node->base.outputs[0]->name, inputs, error};

    *output = compute(&call);
    return *output ? OPD_OK : node_prefix_error(node, error);
}
