/* Exporters associate the products in a GELU in many ways, so the match follows no fixed pattern.
 * It works out what each value downstream of x is, as scale * x^power * factor(x), until one of
 * them is an activation. */
#include "plugins/common/activation.h"

#include "plugins/common/element.h"
#include "plugins/common/node.h"

#include <math.h>

#define SQRT_HALF 0.70710678F
#define SQRT_TWO_OVER_PI 0.79788456F
#define GELU_CUBIC 0.044715F

enum factor {
    FACTOR_ONE,
    FACTOR_SIGMOID,
    FACTOR_HARD_SIGMOID, /* with the slope of HardSwish */
    FACTOR_ERF,          /* erf(x / sqrt 2) */
    FACTOR_ERF_PLUS_ONE,
    FACTOR_CUBIC, /* x + 0.044715 x^3 */
    FACTOR_TANH,  /* tanh(sqrt(2 / pi) * cubic) */
    FACTOR_TANH_PLUS_ONE,
};

struct term {
    float scale;
    int power;
    enum factor factor;
    uint32_t needs; /* bit i: entry i of the search is on the way here */
};

struct search {
    const opd_value *values[2 * ACTIVATION_MAX_NODES]; /* x first */
    struct term terms[2 * ACTIVATION_MAX_NODES];
    size_t count;
};

struct activation activation_none(void)
{
    return (struct activation){.kind = ACTIVATION_NONE, .low = -INFINITY, .high = INFINITY};
}

static bool fits_float(opd_dtype dtype)
{
    return dtype_is_float(dtype) && dtype != OPD_FLOAT64;
}

static bool read_scalar(const opd_value *value, float *scalar)
{
    if (!value->data || !fits_float(value->dtype) || value_count(value) != 1) {
        return false;
    }
    *scalar = (float)element_get(value->dtype, value->data, 0);
    return true;
}

static bool read_clip(struct activation *clip, const opd_node *node)
{
    const opd_value *low = node_input(node, 1);
    const opd_value *high = node_input(node, 2);

    clip->low = node_float(node, "min", -INFINITY);
    clip->high = node_float(node, "max", INFINITY);
    if ((low && !read_scalar(low, &clip->low)) || (high && !read_scalar(high, &clip->high)) ||
        isnan(clip->low) || isnan(clip->high)) {
        return false;
    }
    clip->low = fminf(clip->low, clip->high);
    return true;
}

static struct activation of_kind(enum activation_kind kind)
{
    struct activation activation = activation_none();

    activation.kind = kind;
    if (kind == ACTIVATION_HARD_SWISH) {
        activation.alpha = 1.0F / 6;
        activation.beta = 0.5F;
    }
    return activation;
}

bool activation_read(struct activation *activation, const opd_node *node)
{
    struct activation found = activation_none();

    if (node_is(node, "Relu")) {
        found.kind = ACTIVATION_CLAMP;
        found.low = 0;
    } else if (node_is(node, "Clip") && read_clip(&found, node)) {
        found.kind = ACTIVATION_CLAMP;
    } else if (node_is(node, "LeakyRelu")) {
        found.kind = ACTIVATION_LEAKY_RELU;
        found.alpha = node_float(node, "alpha", 0.01F);
    } else if (node_is(node, "Sigmoid")) {
        found.kind = ACTIVATION_SIGMOID;
    } else if (node_is(node, "Tanh")) {
        found.kind = ACTIVATION_TANH;
    } else if (node_is(node, "HardSigmoid")) {
        found.kind = ACTIVATION_HARD_SIGMOID;
        found.alpha = node_float(node, "alpha", 0.2F);
        found.beta = node_float(node, "beta", 0.5F);
    } else if (node_is(node, "HardSwish")) {
        found = of_kind(ACTIVATION_HARD_SWISH);
    } else if (node_is(node, "Swish") && node_float(node, "alpha", 1) == 1) {
        found.kind = ACTIVATION_SILU;
    } else if (node_is(node, "Gelu")) {
        bool exact = strcmp(node_string(node, "approximate", "none"), "none") == 0;

        found.kind = exact ? ACTIVATION_GELU : ACTIVATION_GELU_TANH;
    }
    if (found.kind == ACTIVATION_NONE || !fits_float(node->inputs[0]->dtype)) {
        return false;
    }
    *activation = found;
    return true;
}

/* Exporters round their constants to as few as six digits. */
static bool is_near(float value, float wanted)
{
    return fabsf(value - wanted) <= 5e-6F * wanted;
}

static bool term_is(struct term term, float scale, int power, enum factor factor)
{
    return term.power == power && term.factor == factor && is_near(term.scale, scale);
}

static bool is_constant(struct term term)
{
    return term.power == 0 && term.factor == FACTOR_ONE;
}

static bool find_term(const struct search *search, const opd_value *value, struct term *term)
{
    for (size_t i = 0; i < search->count; i++) {
        if (search->values[i] == value) {
            *term = search->terms[i];
            return true;
        }
    }
    *term = (struct term){0};
    return read_scalar(value, &term->scale) && value->rank <= search->values[0]->rank;
}

/* The next two return FACTOR_ONE for what is part of no activation. */
static enum factor sum_factor(struct term a, struct term b)
{
    if (term_is(a, 1, 1, FACTOR_ONE) && term_is(b, GELU_CUBIC, 3, FACTOR_ONE)) {
        return FACTOR_CUBIC;
    }
    if (term_is(a, 1, 0, FACTOR_ERF) && term_is(b, 1, 0, FACTOR_ONE)) {
        return FACTOR_ERF_PLUS_ONE;
    }
    if (term_is(a, 1, 0, FACTOR_TANH) && term_is(b, 1, 0, FACTOR_ONE)) {
        return FACTOR_TANH_PLUS_ONE;
    }
    return FACTOR_ONE;
}

static enum factor function_factor(const opd_node *node, struct term a)
{
    if (node_is(node, "Sigmoid") && term_is(a, 1, 1, FACTOR_ONE)) {
        return FACTOR_SIGMOID;
    }
    if (node_is(node, "HardSigmoid") && term_is(a, 1, 1, FACTOR_ONE) &&
        is_near(node_float(node, "alpha", 0.2F), 1.0F / 6) &&
        node_float(node, "beta", 0.5F) == 0.5F) {
        return FACTOR_HARD_SIGMOID;
    }
    if (node_is(node, "Erf") && term_is(a, SQRT_HALF, 1, FACTOR_ONE)) {
        return FACTOR_ERF;
    }
    if (node_is(node, "Tanh") && term_is(a, SQRT_TWO_OVER_PI, 0, FACTOR_CUBIC)) {
        return FACTOR_TANH;
    }
    return FACTOR_ONE;
}

static bool evaluate(const struct search *search, const opd_node *node, struct term *result)
{
    struct term a;
    struct term b = {0};

    if (node->input_count > 2 || !node->inputs[0] || !find_term(search, node->inputs[0], &a) ||
        (node->input_count == 2 && !find_term(search, node->inputs[1], &b))) {
        return false;
    }
    *result = (struct term){.scale = 1, .needs = a.needs | b.needs};
    if (node_is(node, "Mul") || (node_is(node, "Div") && is_constant(b) && b.scale != 0)) {
        result->scale = node_is(node, "Mul") ? a.scale * b.scale : a.scale / b.scale;
        result->power = a.power + b.power;
        result->factor = a.factor == FACTOR_ONE ? b.factor : a.factor;
        return result->power <= 3 && (a.factor == FACTOR_ONE || b.factor == FACTOR_ONE);
    }
    if (node_is(node, "Pow")) {
        result->power = 3;
        return term_is(a, 1, 1, FACTOR_ONE) && is_constant(b) && b.scale == 3;
    }
    if (node_is(node, "Add")) {
        result->factor = sum_factor(a, b) != FACTOR_ONE ? sum_factor(a, b) : sum_factor(b, a);
    } else {
        result->factor = function_factor(node, a);
    }
    return result->factor != FACTOR_ONE;
}

static enum activation_kind term_kind(struct term term)
{
    return term_is(term, 1, 1, FACTOR_SIGMOID)            ? ACTIVATION_SILU
           : term_is(term, 1, 1, FACTOR_HARD_SIGMOID)     ? ACTIVATION_HARD_SWISH
           : term_is(term, 0.5F, 1, FACTOR_ERF_PLUS_ONE)  ? ACTIVATION_GELU
           : term_is(term, 0.5F, 1, FACTOR_TANH_PLUS_ONE) ? ACTIVATION_GELU_TANH
                                                          : ACTIVATION_NONE;
}

static size_t list_nodes(const struct search *search, uint32_t needs, const opd_node **nodes)
{
    size_t count = 0;

    if (__builtin_popcount(needs) > ACTIVATION_MAX_NODES) {
        return 0;
    }
    for (size_t i = 1; i < search->count; i++) {
        if (needs & OPD_BIT(i)) {
            nodes[count++] = search->values[i]->producer;
        }
    }
    return count;
}

size_t activation_match(struct activation *activation, const opd_value *x,
                        const opd_node *nodes[ACTIVATION_MAX_NODES])
{
    struct search search = {.values = {x}, .terms = {{.scale = 1, .power = 1}}, .count = 1};

    if (x->dtype != OPD_FLOAT32) {
        return 0;
    }
    for (size_t i = 0; i < search.count; i++) {
        const opd_value *value = search.values[i];

        for (size_t use = 0; use < value->consumer_count; use++) {
            const opd_node *node = value->consumers[use];
            struct term term;

            if (search.count == COUNT_OF(search.values)) {
                return 0;
            }
            if (find_term(&search, node->outputs[0], &term) || !evaluate(&search, node, &term)) {
                continue;
            }
            term.needs |= OPD_BIT(search.count);
            search.values[search.count] = node->outputs[0];
            search.terms[search.count++] = term;
            if (term_kind(term) != ACTIVATION_NONE) {
                size_t count = list_nodes(&search, term.needs, nodes);

                if (count > 0) {
                    *activation = of_kind(term_kind(term));
                }
                return count;
            }
        }
    }
    return 0;
}

size_t activation_follow(struct activation *activation, const opd_value *x,
                         const opd_node *nodes[ACTIVATION_MAX_NODES])
{
    const opd_node *next = value_sole_consumer(x);

    if (activation_read(activation, next) && next->inputs[0] == x) {
        nodes[0] = next;
        return 1;
    }
    return activation_match(activation, x, nodes);
}
