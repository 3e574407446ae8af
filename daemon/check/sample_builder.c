#include "daemon/check/sample_builder.h"

#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>

#include "plugins/common/element.h"
#include "proto/util/text.h"

static void *keep(struct sample *sample, const void *items, size_t count, size_t size)
{
    return must(pool_copy(&sample->graph.pool, items, count, size));
}

int64_t pick(struct sample *sample, int64_t least, int64_t most)
{
    return random_between(&sample->model, least, most);
}

bool one_in(struct sample *sample, int64_t odds)
{
    return random_one_in(&sample->model, odds);
}

int64_t vary(struct sample *sample, int64_t least, int64_t most)
{
    return random_between(&sample->sizes, least, most);
}

int64_t pick_width(struct sample *sample, int64_t most)
{
    int64_t unit = (int64_t)4 << pick(sample, 0, 4);

    if (unit >= most || one_in(sample, 3)) {
        return pick(sample, 1, one_in(sample, 2) && most > 5 ? 5 : most);
    }
    int64_t multiple = unit * pick(sample, 1, (most - 1) / unit);

    return multiple + pick(sample, -1, 1);
}

struct shape shape_of(size_t rank, const int64_t *sizes)
{
    struct shape shape = {.rank = (int)rank};

    memcpy(shape.sizes, sizes, rank * sizeof *sizes);
    return shape;
}

struct shape shape_like(const struct value *value)
{
    return shape_of(value->base.rank, value->base.shape);
}

void pick_dtype(struct sample *sample)
{
    sample->dtype =
        one_in(sample, 4) ? (opd_dtype)pick(sample, OPD_FLOAT32, OPD_UINT64) : OPD_FLOAT32;
}

/* ---- Values ---- */

static struct value *add_value(struct sample *sample)
{
    char name[24];

    if (sample->graph.value_count == SAMPLE_MAX_VALUES) {
        (void)fputs("opd: a generator needs more than SAMPLE_MAX_VALUES\n", stderr);
        abort();
    }
    (void)snprintf(name, sizeof name, "v%zu", sample->graph.value_count);
    return must(graph_add_value(&sample->graph, keep(sample, name, strlen(name) + 1, 1)));
}

static struct value *add_source(struct sample *sample, opd_dtype dtype, struct shape shape)
{
    struct value *value = add_value(sample);

    (void)value_set_shape(value, dtype, shape.rank, shape.sizes, &sample->error);
    sample_give_memory(sample, value);
    return value;
}

static struct value *make_constant(struct sample *sample, struct value *value)
{
    struct constant *constant = must(constant_new(value_bytes(value)));

    memcpy(constant->data, sample->contents[value->id].data, value_bytes(value));
    (void)value_set_constant(value, constant, &sample->error);
    return value;
}

static void fill(const opd_tensor *tensor, struct random *random, double least, double most)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);

    for (int64_t i = 0; i < count; i++) {
        if (dtype_is_float(tensor->dtype)) {
            tensor_set(tensor, i, random_real(random, least, most));
        } else {
            tensor_set_int(tensor, i,
                           random_between(random, (int64_t)floor(least), (int64_t)ceil(most)));
        }
    }
}

static double any_special(struct random *random)
{
    static const double specials[] = {NAN, NAN, -INFINITY, -INFINITY, INFINITY};

    return specials[random_between(random, 0, COUNT_OF(specials) - 1)];
}

static void set_any(const opd_tensor *tensor, struct random *random, double number)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);

    if (count > 0 && dtype_is_float(tensor->dtype)) {
        tensor_set(tensor, random_between(random, 0, count - 1), number);
    }
}

static void add_few_specials(const opd_tensor *tensor, struct random *random)
{
    for (int64_t left = random_between(random, 1, 4); left > 0; left--) {
        set_any(tensor, random, any_special(random));
    }
}

static void add_many_specials(const opd_tensor *tensor, struct random *random)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);
    bool mostly_lowest = random_one_in(random, 3); /* so that whole windows hold nothing else */

    for (int64_t i = 0; i < count; i++) {
        if (random_one_in(random, 12)) {
            tensor_set(tensor, i, any_special(random));
        } else if (mostly_lowest && !random_one_in(random, 12)) {
            tensor_set(tensor, i, -INFINITY);
        }
    }
}

static void repeat_along(const opd_tensor *tensor, int axis)
{
    int64_t count = opd_shape_count(tensor->rank, tensor->shape);
    int64_t stride = tensor->strides[axis];
    size_t size = opd_dtype_size(tensor->dtype);
    char *bytes = tensor->data;

    for (int64_t i = stride; i < count; i++) {
        if (i / stride % tensor->shape[axis] != 0) {
            memcpy(bytes + i * size, bytes + (i - stride) * size, size);
        }
    }
}

struct value *input(struct sample *sample, struct shape shape)
{
    struct value *value = add_source(sample, sample->dtype, shape);
    const opd_tensor *tensor = &sample->contents[value->id];
    struct random random = random_fork(sample->sizes, value->id);

    if (sample->dtype == OPD_BOOL) {
        fill(tensor, &random, 0, 1);
    } else {
        fill(tensor, &random, sample->mean - 2, sample->mean + 2);
    }
    if (sample->outlier != 0) {
        set_any(tensor, &random, sample->outlier);
    } else if (sample->specials == SPECIALS_FEW) {
        add_few_specials(tensor, &random);
    } else if (sample->specials == SPECIALS_MANY && dtype_is_float(sample->dtype)) {
        add_many_specials(tensor, &random);
    }
    /* Such an input can be given a stride of zero. */
    if (shape.rank > 0 && sample->mean == 0 && sample->outlier == 0 && random_one_in(&random, 8)) {
        int axis = (int)random_between(&random, 0, shape.rank - 1);

        repeat_along(tensor, axis);
        sample->repeats[value->id] = OPD_BIT(axis);
    }
    must(graph_add_input(&sample->graph, value) ? value : NULL);
    return value;
}

struct value *uniform(struct sample *sample, struct shape shape, double least, double most)
{
    struct value *value = add_source(sample, sample->dtype, shape);
    struct random random = random_fork(sample->model, value->id);

    fill(&sample->contents[value->id], &random, least, most);
    return make_constant(sample, value);
}

static struct value *parameters(struct sample *sample, struct shape shape, double least,
                                double most, bool may_be_special)
{
    struct value *value = add_source(sample, sample->dtype, shape);
    const opd_tensor *tensor = &sample->contents[value->id];
    struct random random = random_fork(sample->model, value->id);

    for (int64_t i = 0; i < opd_shape_count(shape.rank, shape.sizes); i++) {
        double size = random_real(&random, least, most);

        tensor_set(tensor, i, random_one_in(&random, 2) ? size : -size);
    }
    if (may_be_special && sample->specials && random_one_in(&random, 3)) {
        add_few_specials(tensor, &random);
    }
    return make_constant(sample, value);
}

/* Times a huge value, the rounding of a weight near zero would decide the result. */
struct value *weights(struct sample *sample, struct shape shape, int64_t terms, bool may_be_special)
{
    double bound = 1.5 / sqrt(terms > 0 ? (double)terms : 1);
    bool meets_huge = sample->specials || sample->outlier != 0;

    return parameters(sample, shape, meets_huge ? bound / 4 : 0, bound, may_be_special);
}

struct value *biases(struct sample *sample, struct shape shape)
{
    return parameters(sample, shape, 0, 1, true);
}

struct value *constant(struct sample *sample, opd_dtype dtype, struct shape shape,
                       const double *elements)
{
    struct value *value = add_source(sample, dtype, shape);

    for (int64_t i = 0; i < opd_shape_count(shape.rank, shape.sizes); i++) {
        tensor_set(&sample->contents[value->id], i, elements[i]);
    }
    return make_constant(sample, value);
}

struct value *scalar(struct sample *sample, double number)
{
    return constant(sample, sample->dtype, SCALAR, &number);
}

struct value *integers(struct sample *sample, size_t count, const int64_t *items)
{
    struct value *value = add_source(sample, OPD_INT64, SHAPE((int64_t)count));

    memcpy(sample->contents[value->id].data, items, count * sizeof *items);
    return make_constant(sample, value);
}

struct value *given(struct sample *sample, const opd_tensor *tensor, bool is_constant)
{
    struct value *value = add_source(sample, tensor->dtype, shape_of(tensor->rank, tensor->shape));

    (void)opd_tensor_copy(&sample->contents[value->id], tensor, &sample->error);
    if (is_constant) {
        return make_constant(sample, value);
    }
    return must(graph_add_input(&sample->graph, value) ? value : NULL);
}

/* ---- Nodes ---- */

void set_attribute(struct sample *sample, const opd_attribute *attribute)
{
    if (sample->attribute_count == SAMPLE_MAX_ATTRIBUTES) {
        opd_error_set(&sample->error, OPD_TOO_LARGE, "a node has too many attributes");
    } else {
        sample->attributes[sample->attribute_count++] = attribute;
    }
}

static opd_attribute *add_attribute(struct sample *sample, const char *name,
                                    opd_attribute_type type, size_t count)
{
    opd_attribute attribute = {.name = name, .type = type, .count = count};
    opd_attribute *kept = keep(sample, &attribute, 1, sizeof attribute);

    set_attribute(sample, kept);
    return kept;
}

void set_int(struct sample *sample, const char *name, int64_t number)
{
    add_attribute(sample, name, OPD_ATTRIBUTE_INT, 1)->ints =
        keep(sample, &number, 1, sizeof number);
}

void set_ints(struct sample *sample, const char *name, size_t count, const int64_t *items)
{
    add_attribute(sample, name, OPD_ATTRIBUTE_INTS, count)->ints =
        keep(sample, items, count, sizeof *items);
}

void set_float(struct sample *sample, const char *name, float number)
{
    add_attribute(sample, name, OPD_ATTRIBUTE_FLOAT, 1)->floats =
        keep(sample, &number, 1, sizeof number);
}

void set_floats(struct sample *sample, const char *name, size_t count, const float *items)
{
    add_attribute(sample, name, OPD_ATTRIBUTE_FLOATS, count)->floats =
        keep(sample, items, count, sizeof *items);
}

void set_string(struct sample *sample, const char *name, const char *text)
{
    add_attribute(sample, name, OPD_ATTRIBUTE_STRING, 1)->strings =
        keep(sample, &text, 1, sizeof text);
}

static struct value *add_node(struct sample *sample, const char *op, size_t count,
                              struct value *const *inputs)
{
    const struct declaration *declaration =
        registry_find(sample->registry, sample->domain ? sample->domain : "", op, sample->opset);

    if (!declaration) {
        opd_error_set(&sample->error, OPD_NOT_FOUND, "no plugin declares %s at opset %d", op,
                      sample->opset);
        return NULL;
    }
    size_t least = declaration->table.min_outputs > 1 ? declaration->table.min_outputs : 1;
    size_t outputs = sample->output_count ? sample->output_count : least;
    struct node *node =
        must(graph_add_node(&sample->graph, declaration, sample->opset, "", count, outputs));

    for (size_t i = 0; i < count; i++) {
        node->inputs[i] = inputs[i] ? &inputs[i]->base : NULL;
        if (inputs[i] && node_needs_value(node, i) && !inputs[i]->constant) {
            opd_error_set(&sample->error, OPD_UNSUPPORTED, "%s needs a constant as input %zu", op,
                          i);
            return NULL;
        }
    }
    for (size_t i = 0; i < outputs; i++) {
        node_set_output(node, i, add_value(sample));
    }
    node->base.attribute_count = sample->attribute_count;
    node->base.attributes =
        keep(sample, sample->attributes, sample->attribute_count, sizeof sample->attributes[0]);

    opd_error error;
    if (node_check(node, &error) || node_infer(node, &error)) {
        sample->error = error;
        return NULL;
    }
    return node_out(node, 0);
}

struct value *apply(struct sample *sample, const char *op, size_t count,
                    struct value *const *inputs)
{
    struct value *output = sample->error.status ? NULL : add_node(sample, op, count, inputs);

    sample->domain = NULL;
    sample->output_count = 0;
    sample->attribute_count = 0;
    return output || count == 0 ? output : inputs[0];
}

/* Where the data decides a shape, the inferred one is an upper bound. */
static bool could_be(const struct node *node, const opd_value *value, const opd_tensor *tensor)
{
    bool bounded = node->declaration->table.flags & OPD_OPERATOR_DATA_DEPENDENT;
    bool fits = value->dtype == tensor->dtype && value->rank == tensor->rank;

    for (int axis = 0; fits && axis < value->rank; axis++) {
        fits = tensor->shape[axis] == value->shape[axis] ||
               (bounded && tensor->shape[axis] < value->shape[axis]);
    }
    return fits;
}

void expect(struct sample *sample, const opd_tensor *outputs, struct case_outcome *outcome)
{
    const struct node *node = sample->error.status ? NULL : sample->graph.nodes[0];

    for (size_t i = 0; node && !sample->error.status && i < node->base.output_count; i++) {
        const opd_value *value = node->base.outputs[i];
        const opd_tensor *wanted = &outputs[i];

        if (!could_be(node, value, wanted)) {
            opd_error_set(
                &sample->error, OPD_INVALID_ARGUMENT, "infer makes output %zu %s%s; expected %s%s",
                i, opd_dtype_name(value->dtype), list_text(value->rank, value->shape).text,
                opd_dtype_name(wanted->dtype), list_text(wanted->rank, wanted->shape).text);
            break;
        }
        opd_tensor *contents = sample_give_memory(sample, node_out(node, i));

        sample_reshape(contents, wanted->shape);
        (void)opd_tensor_copy(contents, wanted, &sample->error);
    }
    sample->expected = EXPECT_CASE;
    sample->outcome = outcome;
    outcome->error = sample->error;
}
