#include "daemon/check/activations.h"

#include <math.h>

struct value *commute(struct sample *sample, const char *op, struct value *a, struct value *b)
{
    return one_in(sample, 2) ? APPLY(sample, op, a, b) : APPLY(sample, op, b, a);
}

struct value *with_scalar(struct sample *sample, const char *op, struct value *x, double c)
{
    return commute(sample, op, x, scalar(sample, c));
}

struct value *clamp(struct sample *sample, struct value *x)
{
    if (one_in(sample, 2)) {
        return APPLY(sample, "Relu", x);
    }
    float low = (float)pick(sample, -2, 0) / 2;
    float high = (float)pick(sample, -1, 6) / 2; /* now and then below `low` */

    if (one_in(sample, 4)) {
        int32_t opset = sample->opset;

        sample->opset = 6;
        set_float(sample, "min", low);
        set_float(sample, "max", high);
        x = APPLY(sample, "Clip", x);
        sample->opset = opset;
        return x;
    }
    struct value *least = one_in(sample, 5) ? NULL : scalar(sample, low);

    return APPLY(sample, "Clip", x, least, one_in(sample, 5) ? NULL : scalar(sample, high));
}

/* x * gate / 2, associated in any way. */
static struct value *half_product(struct sample *sample, struct value *x, struct value *gate)
{
    switch (pick(sample, 0, 2)) {
    case 0:
        return with_scalar(sample, "Mul", commute(sample, "Mul", x, gate), 0.5);
    case 1:
        return commute(sample, "Mul", x, with_scalar(sample, "Mul", gate, 0.5));
    default:
        return commute(sample, "Mul", gate, with_scalar(sample, "Mul", x, 0.5));
    }
}

static struct value *gelu(struct sample *sample, struct value *x)
{
    struct value *scaled = one_in(sample, 3) ? with_scalar(sample, "Mul", x, M_SQRT1_2)
                                             : APPLY(sample, "Div", x, scalar(sample, M_SQRT2));
    double one = one_in(sample, 8) ? 1.25 : 1; /* a near miss, which is no GELU */

    return half_product(sample, x, with_scalar(sample, "Add", APPLY(sample, "Erf", scaled), one));
}

static struct value *gelu_tanh(struct sample *sample, struct value *x)
{
    struct value *cube = one_in(sample, 2) ? APPLY(sample, "Pow", x, scalar(sample, 3))
                                           : commute(sample, "Mul", x, APPLY(sample, "Mul", x, x));
    struct value *sum = commute(sample, "Add", x, with_scalar(sample, "Mul", cube, 0.044715));
    struct value *gate = APPLY(sample, "Tanh", with_scalar(sample, "Mul", sum, sqrt(M_2_PI)));

    return half_product(sample, x, with_scalar(sample, "Add", gate, 1));
}

struct value *hard_sigmoid(struct sample *sample, struct value *x)
{
    set_float(sample, "alpha", one_in(sample, 4) ? 0.4F : 1.0F / 6);
    return APPLY(sample, "HardSigmoid", x);
}

struct value *activation(struct sample *sample, struct value *x)
{
    static const char *const plain[] = {"Sigmoid", "Tanh", "HardSwish", "Gelu", "LeakyRelu"};

    switch (pick(sample, 0, 9)) {
    case 0:
        return clamp(sample, x);
    case 1:
        return hard_sigmoid(sample, x);
    case 2:
        return commute(sample, "Mul", x, hard_sigmoid(sample, x));
    case 3:
        return commute(sample, "Mul", x, APPLY(sample, "Sigmoid", x));
    case 4:
        return gelu(sample, x);
    case 5:
        return gelu_tanh(sample, x);
    case 6:
        set_string(sample, "approximate", "tanh");
        return APPLY(sample, "Gelu", x);
    default:
        return APPLY(sample, plain[pick(sample, 0, COUNT_OF(plain) - 1)], x);
    }
}
