#include "daemon/check/node_generators.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_INPUTS 8
#define MAX_ITEMS (2 * OPD_MAX_RANK)

struct reader {
    struct sample *sample;
    const char *op;
    int64_t letters['Z' - 'A' + 1];
    struct value *inputs[MAX_INPUTS];
    size_t input_count;
};

struct numbers {
    size_t count;
    double reals[MAX_ITEMS];
};

static double read_number(const struct reader *reader, char **text)
{
    double number = isupper((unsigned char)**text) ? 1 : strtod(*text, text);

    return isupper((unsigned char)**text) ? number * (double)reader->letters[*(*text)++ - 'A']
                                          : number;
}

static struct numbers read_numbers(const struct reader *reader, char *text)
{
    struct numbers numbers = {0};

    while (*text && *text != ']' && *text != '}' && numbers.count < COUNT_OF(numbers.reals)) {
        numbers.reals[numbers.count++] = read_number(reader, &text);
        text += *text == ',';
    }
    return numbers;
}

static struct shape read_shape(const struct reader *reader, char *text)
{
    struct numbers numbers = read_numbers(reader, text);
    struct shape shape = {0};

    for (; (size_t)shape.rank < numbers.count && shape.rank < OPD_MAX_RANK; shape.rank++) {
        shape.sizes[shape.rank] = (int64_t)numbers.reals[shape.rank];
    }
    return shape;
}

/* Cuts `text` down to one of its alternatives. */
static char *choose(struct sample *sample, char *text)
{
    int64_t count = 1;

    for (const char *c = text; *c; c++) {
        count += *c == '|';
    }
    for (int64_t skip = pick(sample, 0, count - 1); skip > 0; skip--) {
        text += strcspn(text, "|") + 1;
    }
    text[strcspn(text, "|")] = '\0';
    return text;
}

static void read_attribute(const struct reader *reader, const char *name, char *text)
{
    struct sample *sample = reader->sample;
    const struct declaration *declaration =
        registry_find(sample->registry, "", reader->op, sample->opset);
    const opd_attribute_rule *rule = declaration ? declaration_rule(declaration, name) : NULL;

    if (!rule || rule->type == OPD_ATTRIBUTE_STRING) { /* apply() refuses an unknown one */
        set_string(sample, name, text);
        return;
    }
    struct numbers numbers = read_numbers(reader, text);
    int64_t ints[MAX_ITEMS] = {0};
    float floats[MAX_ITEMS] = {0};

    for (size_t i = 0; i < numbers.count; i++) {
        ints[i] = (int64_t)numbers.reals[i];
        floats[i] = (float)numbers.reals[i];
    }
    if (rule->type == OPD_ATTRIBUTE_INT) {
        set_int(sample, name, ints[0]);
    } else if (rule->type == OPD_ATTRIBUTE_INTS) {
        set_ints(sample, name, numbers.count, ints);
    } else if (rule->type == OPD_ATTRIBUTE_FLOAT) {
        set_float(sample, name, floats[0]);
    } else {
        set_floats(sample, name, numbers.count, floats);
    }
}

static opd_dtype dtype_of_prefix(const struct sample *sample, char prefix)
{
    switch (prefix) {
    case 'b':
        return OPD_BOOL;
    case 'f':
    case 'u':
        return OPD_FLOAT32;
    case 'i':
    case '{':
        return OPD_INT64;
    default:
        return sample->dtype;
    }
}

static struct value *read_random(const struct reader *reader, char *word, struct shape shape)
{
    switch (*word++) {
    case 'c':
        return uniform(reader->sample, shape, -1, 1);
    case 'p':
        return uniform(reader->sample, shape, 1 - 0.5 * (reader->sample->dtype <= OPD_FLOAT64), 2);
    case 'u':
        return uniform(reader->sample, shape, 0, 4);
    case 'i':
        return uniform(reader->sample, shape, 0, read_number(reader, &word) - 1);
    default:
        return input(reader->sample, shape);
    }
}

static struct value *read_input(const struct reader *reader, char *word)
{
    struct sample *sample = reader->sample;
    opd_dtype usual = sample->dtype;
    char *bracket = strchr(word, '[');
    char *brace = strchr(word, '{');
    struct value *value;

    sample->dtype = dtype_of_prefix(sample, word[0]);
    if (bracket) {
        value = read_random(reader, word, read_shape(reader, bracket + 1));
    } else {
        struct numbers numbers = read_numbers(reader, (brace ? brace : word) + 1);

        value = constant(sample, sample->dtype, brace ? SHAPE((int64_t)numbers.count) : SCALAR,
                         numbers.reals);
    }
    sample->dtype = usual;
    return value;
}

static void read_word(struct reader *reader, char *word)
{
    struct sample *sample = reader->sample;
    char *equals = strchr(word, '=');

    if (equals) {
        *equals = '\0';
        read_attribute(reader, word, choose(sample, equals + 1));
        return;
    }
    word = choose(sample, word);
    switch (word[0]) {
    case '\0':
        break;
    case '@':
        sample->opset = (int32_t)strtol(word + 1, NULL, 10);
        break;
    case ':':
        sample->domain = word + 1;
        break;
    case '>':
        sample->output_count = strtoul(word + 1, NULL, 10);
        break;
    case '~':
        sample->tolerance = strtod(word + 1, NULL);
        break;
    case '+':
        sample->mean = strtod(word + 1, NULL);
        break;
    case '!':
        sample->specials = SPECIALS_MANY;
        break;
    default:
        if (reader->input_count < MAX_INPUTS) {
            reader->inputs[reader->input_count++] =
                word[0] == '-' ? NULL : read_input(reader, word);
        }
    }
}

void build_from_spec(struct sample *sample)
{
    char *rest = must(pool_string(&sample->graph.pool, sample->recipe));
    struct reader reader = {.sample = sample, .op = strsep(&rest, " ")};

    for (int letter = 'A'; letter <= 'Z'; letter++) {
        reader.letters[letter - 'A'] = strchr("CKM", letter)  ? pick_width(sample, 70)
                                       : strchr("HW", letter) ? vary(sample, 1, 7)
                                       : strchr("ND", letter) ? vary(sample, 1, 3)
                                                              : pick(sample, 1, 4);
    }
    pick_dtype(sample);
    while (rest) {
        read_word(&reader, strsep(&rest, " "));
    }
    apply(sample, reader.op, reader.input_count, reader.inputs);
}

void build_pointwise(struct sample *sample)
{
    const opd_operator *table = &((const struct declaration *)sample->recipe)->table;
    size_t count = table->min_inputs + (table->max_inputs == OPD_VARIADIC ? pick(sample, 0, 2) : 0);
    struct value *inputs[MAX_INPUTS];
    struct shape shape = {.rank = one_in(sample, 2) ? 4 : (int)pick(sample, 0, 5)};

    pick_dtype(sample);
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.sizes[axis] = axis == 1 ? pick_width(sample, 40) : vary(sample, 1, 4);
    }
    count = count < MAX_INPUTS ? count : MAX_INPUTS;
    for (size_t i = 0; i < count; i++) {
        struct shape own = shape;

        for (int axis = i > 0 && one_in(sample, 2) ? 0 : own.rank; axis < own.rank; axis++) {
            own.sizes[axis] = one_in(sample, 2) ? 1 : own.sizes[axis];
        }
        inputs[i] = input(sample, own);
    }
    for (const opd_attribute_rule *rule = table->attributes; rule && rule->name; rule++) {
        if (rule->type == OPD_ATTRIBUTE_FLOAT && (rule->required || one_in(sample, 2))) {
            set_float(sample, rule->name, (float)pick(sample, 1, 6) / 4);
        } else if (rule->type == OPD_ATTRIBUTE_INT && rule->required) {
            set_int(sample, rule->name, pick(sample, 0, 2));
        }
    }
    sample->domain = table->domain;
    sample->opset = table->last_opset;
    apply(sample, table->name, count, inputs);
}
