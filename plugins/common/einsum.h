/* The equation of an Einsum node. */
#ifndef COMMON_EINSUM_H
#define COMMON_EINSUM_H

#include <opd/plugin.h>

#define MOST_OPERANDS 32
#define LETTERS 52

/* The first labels are the axes of the ellipsis, lined up at their end. Letters follow in ASCII
 * order, so that an implicit output lists its labels in rising order. */
#define LABEL_COUNT (OPD_MAX_RANK + LETTERS)
#define LABEL(label) (UINT64_C(1) << (label))

struct term {
    int rank;
    uint8_t labels[OPD_MAX_RANK];
    uint64_t mask;
};

struct equation {
    size_t operand_count;
    struct term operands[MOST_OPERANDS];
    struct term output;
    int64_t sizes[LABEL_COUNT];
};

/* Checks the equation against the inputs, so it serves infer; after that it cannot fail. */
opd_status equation_read(struct equation *equation, const opd_node *node, opd_error *error);

/* Turns the two inputs and the output into views that a MatMul can take, all of one rank. False if
 * the equation is no such product. That depends on the strides only if it sums over several labels
 * and `any_strides` is false. */
bool einsum_as_product(const opd_node *node, opd_tensor operands[3], bool any_strides);

#endif
