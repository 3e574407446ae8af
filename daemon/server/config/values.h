/* The values of flags and settings, as people type them. Each reader returns false, and may have
 * written to its result, if the text is not of its kind. */
#ifndef SERVER_CONFIG_VALUES_H
#define SERVER_CONFIG_VALUES_H

#include <opd/types.h>

#define VALUE_BOOLEANS "true or false"
#define VALUE_PRECISIONS "float32, bfloat16 or float16"

enum {
    SHAPES_MAX = 32,
    SHAPE_MAX_NAME = 128,
    SHAPE_ANY = -1, /* written as "*" */
};

struct named_shape {
    size_t set;                 /* shapes of one set describe the inputs of one request */
    char input[SHAPE_MAX_NAME]; /* empty for the input that has the same place in the model */
    int rank;
    int64_t sizes[OPD_MAX_RANK];
};

struct shapes {
    struct named_shape items[SHAPES_MAX]; /* by set */
    size_t count;
};

bool value_boolean(const char *text, bool *value);
bool value_precision(const char *text, opd_dtype *value);

/* Sets are separated by commas, and their shapes by spaces: "1x3x8x8, 4x3x8x8" or "a=1x8 b=1x*". */
bool value_shapes(const char *text, struct shapes *shapes);

#endif
