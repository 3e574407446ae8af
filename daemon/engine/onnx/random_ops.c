/* The random operators that can be said in terms of RandomNormalLike and RandomUniformLike. */
#include "daemon/engine/onnx/expand.h"

enum {
    ONNX_FLOAT = 1
};

static void expand_shaped(struct expansion *e)
{
    const opd_attribute *shape = node_find_attribute(e->node, "shape");
    struct value *zeros = EMIT(e, "ConstantOfShape", expansion_ints(e, shape->ints, shape->count));

    e->outputs[0] = EMIT_NODE(e, (expander_of(e)->op, .inherits = true), zeros);
}

static void expand_bernoulli(struct expansion *e)
{
    struct value *input = expansion_input(e, 0);
    struct value *chance = EMIT_NODE(e, ("Cast", WITH(WITH_INT("to", ONNX_FLOAT))), input);
    struct value *draw = EMIT_NODE(
        e, ("RandomUniformLike", WITH(WITH_INT("dtype", ONNX_FLOAT)), .inherits = true), chance);
    struct value *hit = EMIT(e, "Less", draw, chance);
    int64_t dtype = expansion_int(e, "dtype", 0);

    e->outputs[0] = dtype ? EMIT_NODE(e, ("Cast", WITH(WITH_INT("to", dtype))), hit)
                          : EMIT(e, "CastLike", hit, input);
}

/* clang-format off */
#define RANDOM_RULES RULE(INT, "dtype"), RULE(FLOAT, "seed")

const struct expander random_expanders[] = {
    {EXPANDER("", "RandomNormal", 0, 0, 1, RANDOM_RULES, REQUIRED_RULE(INTS, "shape"),
              RULE(FLOAT, "mean"), RULE(FLOAT, "scale")),
     .expand = expand_shaped, .op = "RandomNormalLike"},
    {EXPANDER("", "RandomUniform", 0, 0, 1, RANDOM_RULES, REQUIRED_RULE(INTS, "shape"),
              RULE(FLOAT, "low"), RULE(FLOAT, "high")),
     .expand = expand_shaped, .op = "RandomUniformLike"},
    {EXPANDER("", "Bernoulli", 1, 1, 1, RANDOM_RULES), .expand = expand_bernoulli},
    {.expand = NULL},
};
/* clang-format on */
