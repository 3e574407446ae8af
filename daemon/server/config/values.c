#include "daemon/server/config/values.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/number.h"
#include "daemon/base/size.h"

bool value_boolean(const char *text, bool *value)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};

    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *value = i % 2;
            return true;
        }
    }
    return false;
}

bool value_precision(const char *text, opd_dtype *value)
{
    static const opd_dtype precisions[] = {OPD_FLOAT32, OPD_BFLOAT16, OPD_FLOAT16};

    for (size_t i = 0; i < COUNT_OF(precisions); i++) {
        if (strcasecmp(text, opd_dtype_name(precisions[i])) == 0) {
            *value = precisions[i];
            return true;
        }
    }
    return false;
}

static const char *skip_spaces(const char *text)
{
    return text + strspn(text, " ");
}

/* Returns what follows the shape, or NULL. */
static const char *read_shape(const char *text, struct named_shape *shape)
{
    size_t length = strcspn(text, "=, ");
    const char *after = skip_spaces(text + length);

    if (*after == '=') {
        if (length == 0 || length >= sizeof shape->input) {
            return NULL;
        }
        memcpy(shape->input, text, length);
        text = skip_spaces(after + 1);
    }
    while (shape->rank < OPD_MAX_RANK) {
        size_t size = 0;
        bool any = *text == '*';

        text = any ? text + 1 : number_digits(text, &size);
        if (!text || (!any && (size == 0 || size > INT32_MAX))) {
            return NULL;
        }
        shape->sizes[shape->rank++] = any ? SHAPE_ANY : (int64_t)size;
        if (tolower((unsigned char)*text) != 'x') {
            return *text == '\0' || *text == ' ' || *text == ',' ? text : NULL;
        }
        text++;
    }
    return NULL;
}

bool value_shapes(const char *text, struct shapes *shapes)
{
    memset(shapes, 0, sizeof *shapes);
    for (size_t set = 0; shapes->count < SHAPES_MAX;) {
        struct named_shape *shape = &shapes->items[shapes->count++];

        shape->set = set;
        text = read_shape(skip_spaces(text), shape);
        if (!text) {
            return false;
        }
        text = skip_spaces(text);
        if (*text == '\0') {
            return true;
        }
        if (*text == ',') {
            set++;
            text++;
        }
    }
    return false;
}
