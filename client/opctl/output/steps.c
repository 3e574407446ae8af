#include "client/opctl/output/steps.h"

#include "client/opctl/util/arena.h"

#include <string.h>

enum {
    MOST_OPERATORS = 4, /* named in full */
};

const char *step_operators(const json_t *step)
{
    const json_t *operators = json_object_get(step, "ops");
    const char *text = "";

    if (json_array_size(operators) == 0 || field_is_true(step, "conversion")) {
        return field_text(step, "op");
    }
    if (json_array_size(operators) > MOST_OPERATORS) {
        return arena_text("%s+%zu more", field_text(step, "op"), json_array_size(operators) - 1);
    }
    FOR_EACH_JSON (name, index, operators) {
        text = arena_join(text, "+", json_text(name));
    }
    return text;
}

const char *step_node(const json_t *step)
{
    const json_t *nodes = json_object_get(step, "nodes");

    FOR_EACH_JSON (name, index, json_object_get(step, "ops")) {
        if (json_equal(name, json_object_get(step, "op"))) {
            return json_text(json_array_get(nodes, index));
        }
    }
    return json_text(json_array_get(nodes, 0));
}

static const char *distinct_formats(const json_t *step, const char *side)
{
    json_auto_t *seen = json_object();
    const char *text = "";

    FOR_EACH_JSON (format, index, json_object_get(step, side)) {
        if (json_is_string(format) && !json_object_get(seen, json_string_value(format))) {
            json_object_set(seen, json_string_value(format), format);
            text = arena_join(text, ",", json_text(format));
        }
    }
    return text;
}

const char *step_formats(const json_t *step)
{
    const char *in = distinct_formats(step, "formats_in");
    const char *out = distinct_formats(step, "formats_out");

    return strcmp(in, out) == 0 && !field_is_true(step, "conversion") ? out
                                                                      : arena_join(in, " -> ", out);
}

const char *step_device(const json_t *steps, const json_t *step)
{
    FOR_EACH_JSON (other, index, steps) {
        if (strcmp(field_text(other, "device"), "cpu") != 0) {
            return field_text(step, "device");
        }
    }
    return "";
}

const char *step_dtype(const json_t *steps, const json_t *step)
{
    const char *from = field_text(step_tensor(step, "inputs"), "dtype");
    const char *to = field_text(step_tensor(step, "outputs"), "dtype");

    if (field_is_true(step, "quantized")) {
        return strcmp(from, to) == 0 ? to : arena_join(from, " -> ", to);
    }
    FOR_EACH_JSON (other, index, steps) {
        const char *dtype = field_text(step_tensor(other, "outputs"), "dtype");

        if (strstr(dtype, "float16") || strstr(dtype, "int8")) {
            return to;
        }
    }
    return "";
}

const json_t *step_tensor(const json_t *step, const char *side)
{
    return json_array_get(json_object_get(step, side), 0);
}
