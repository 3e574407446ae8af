#include "plugins/common/einsum.h"

#include "plugins/common/node.h"

#include <inttypes.h>

static bool term_add(struct term *term, int label)
{
    if (term->rank == OPD_MAX_RANK) {
        return false;
    }
    term->labels[term->rank++] = (uint8_t)label;
    term->mask |= LABEL(label);
    return true;
}

static int letter_label(char letter)
{
    if (letter >= 'A' && letter <= 'Z') {
        return OPD_MAX_RANK + letter - 'A';
    }
    return letter >= 'a' && letter <= 'z' ? OPD_MAX_RANK + 26 + letter - 'a' : -1;
}

/* Reads up to the next comma or arrow, giving an ellipsis so many axes. */
static bool term_parse(struct term *term, const char **text, int ellipsis)
{
    bool valid = true;
    bool seen = false;

    *term = (struct term){0};
    for (; valid && **text && !strchr(",-", **text); ++*text) {
        if (strncmp(*text, "...", 3) == 0 && !seen) {
            for (int back = ellipsis; valid && back > 0; back--) {
                valid = term_add(term, OPD_MAX_RANK - back);
            }
            seen = true;
            *text += 2;
        } else if (**text != ' ') {
            valid = letter_label(**text) >= 0 && term_add(term, letter_label(**text));
        }
    }
    return valid;
}

static opd_status read_operand(struct equation *equation, const opd_node *node, size_t input,
                               const char **text, opd_error *error)
{
    const opd_value *value = node->inputs[input];
    struct term *term = &equation->operands[input];
    const char *start = *text;

    if (!value || !term_parse(term, &start, 0) ||
        !term_parse(term, text, value->rank - term->rank) || term->rank != value->rank) {
        return OPD_FAIL(
            error, OPD_INVALID_ARGUMENT,
            "term %zu of the equation does not fit its input; expected a letter for each "
            "axis, or an ellipsis for several",
            input);
    }
    for (int axis = 0; axis < term->rank; axis++) {
        int64_t *size = &equation->sizes[term->labels[axis]];
        const uint8_t *first_use = memchr(term->labels, term->labels[axis], OPD_MAX_RANK);
        int64_t own = value->shape[axis];

        if (own != value->shape[first_use - term->labels] ||
            (own != *size && own != 1 && *size != 1)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "axis %d of input %zu has size %" PRId64
                            ", but its label has size %" PRId64,
                            axis, input, own, *size);
        }
        *size = own == 1 ? *size : own;
    }
    return OPD_OK;
}

static opd_status read_output(struct equation *equation, const char *text, opd_error *error)
{
    uint64_t used = 0;
    uint64_t repeated = 0;
    bool valid = true;

    for (size_t i = 0; i < equation->operand_count; i++) {
        for (int axis = 0; axis < equation->operands[i].rank; axis++) {
            repeated |= used & LABEL(equation->operands[i].labels[axis]);
            used |= LABEL(equation->operands[i].labels[axis]);
        }
    }
    if (strncmp(text, "->", 2) == 0) {
        text += 2;
        valid = term_parse(&equation->output, &text,
                           __builtin_popcountll(used & (LABEL(OPD_MAX_RANK) - 1)));
    } else {
        for (int label = 0; valid && label < LABEL_COUNT; label++) {
            if ((label < OPD_MAX_RANK ? used : used & ~repeated) & LABEL(label)) {
                valid = term_add(&equation->output, label);
            }
        }
    }
    if (!valid || *text || (equation->output.mask & ~used) ||
        __builtin_popcountll(equation->output.mask) != equation->output.rank) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the equation must have one term for each of the %zu inputs, and an output "
                        "of at most %d distinct labels from those terms",
                        equation->operand_count, OPD_MAX_RANK);
    }
    return OPD_OK;
}

opd_status equation_read(struct equation *equation, const opd_node *node, opd_error *error)
{
    const char *text = node_string(node, "equation", "");

    *equation = (struct equation){.operand_count = node->input_count};
    for (int label = 0; label < LABEL_COUNT; label++) {
        equation->sizes[label] = 1;
    }
    for (size_t i = 0; i < node->input_count; i++) {
        if (i > 0 && *text++ != ',') {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "the equation has %zu terms; expected one for each of %zu inputs", i,
                            node->input_count);
        }
        if (read_operand(equation, node, i, &text, error)) {
            return OPD_INVALID_ARGUMENT;
        }
    }
    return read_output(equation, text, error);
}

/* The operands that have a label, as OPD_BIT of each, decide its part in the product. */
enum {
    SUMMED = 3,
    ROWS = 5,
    COLUMNS = 6,
};

struct product_axis {
    int64_t size;
    int64_t strides[3];
    unsigned part;
};

/* Merges each axis with one that it continues in every operand, and returns how many are left. */
static int merge_axes(struct product_axis *axes, int count)
{
    for (int pair = 0; pair < count * count; pair++) {
        struct product_axis *inner = &axes[pair / count];
        struct product_axis *outer = &axes[pair % count];
        bool merges = inner != outer && inner->part == outer->part;

        for (int i = 0; i < 3; i++) {
            merges &= outer->strides[i] == inner->strides[i] * inner->size;
        }
        if (merges) {
            inner->size *= outer->size;
            *outer = axes[--count];
            pair = -1;
        }
    }
    return count;
}

/* Removes the longest axis with this part, or makes one up. */
static struct product_axis take_axis(struct product_axis *axes, int *count, unsigned part)
{
    struct product_axis longest = {.size = 1};
    int place = -1;

    for (int i = 0; i < *count; i++) {
        if (axes[i].part == part && axes[i].size > longest.size) {
            longest = axes[place = i];
        }
    }
    if (place >= 0) {
        axes[place] = axes[--*count];
    }
    return longest;
}

/* Lists the labels longer than 1. Returns their number, or -1 for a diagonal or an empty axis. */
static int list_axes(struct product_axis *axes, const struct equation *equation,
                     const opd_tensor operands[3])
{
    int count = 0;

    for (int label = 0; label < LABEL_COUNT; label++) {
        struct product_axis found = {.size = equation->sizes[label]};

        for (int i = 0; found.size != 1 && i < 3; i++) {
            const struct term *term = i < 2 ? &equation->operands[i] : &equation->output;

            for (int axis = 0; axis < term->rank; axis++) {
                if (term->labels[axis] != label || operands[i].shape[axis] == 1) {
                    continue;
                }
                if ((found.part & OPD_BIT(i)) || found.size == 0) {
                    return -1;
                }
                found.part |= OPD_BIT(i);
                found.strides[i] = operands[i].strides[axis];
            }
        }
        if (found.part) {
            axes[count++] = found;
        }
    }
    return count;
}

bool einsum_as_product(const opd_node *node, opd_tensor operands[3], bool any_strides)
{
    struct product_axis axes[2 * OPD_MAX_RANK];
    struct equation equation;
    int summed = 0;

    if (node->input_count != 2 || equation_read(&equation, node, NULL)) {
        return false;
    }
    int count = list_axes(axes, &equation, operands);

    for (int i = 0; i < count; i++) {
        summed += axes[i].part < ROWS;
    }
    if (count < 0 || count - summed > OPD_MAX_RANK - 2 || (any_strides && summed > 1)) {
        return false;
    }
    count = merge_axes(axes, count);

    struct product_axis rows = take_axis(axes, &count, ROWS);
    struct product_axis depth = take_axis(axes, &count, SUMMED);
    struct product_axis columns = take_axis(axes, &count, COLUMNS);

    for (int i = 0; i < count; i++) {
        if (axes[i].part < ROWS) {
            return false;
        }
    }
    for (int i = 0; i < 3; i++) {
        axes[count] = i == 1 ? depth : rows;
        axes[count + 1] = i == 0 ? depth : columns;
        operands[i].rank = count + 2;
        for (int axis = 0; axis < operands[i].rank; axis++) {
            operands[i].shape[axis] = axes[axis].size;
            operands[i].strides[axis] = axes[axis].strides[i];
        }
    }
    return true;
}
