#include "daemon/server/config/triton.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/confine.h"
#include "daemon/server/config/ensemble.h"
#include "daemon/server/config/textproto.h"
#include "proto/util/text.h"

struct reading {
    struct triton_config *config;
    struct pool *pool;
    const struct textproto_field *field; /* the one in hand, whose line a fault names */
    opd_error *error;
};

/* A message's table of these ends with one without a name. */
struct rule {
    const char *name;
    opd_status (*read)(struct reading *reading,
                       const struct textproto_field *field); /* NULL: it changes no answer */
    enum textproto_kind kind;
    bool repeats;
};

const struct triton_config triton_defaults = {.model_file = "model.onnx"};

static opd_status mismatch(const struct reading *reading, const struct textproto_field *field,
                           const char *expected)
{
    return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "%s must be %s", field->name, expected);
}

static opd_status read_message(struct reading *reading, const struct textproto_field *fields,
                               const struct rule *rules)
{
    static const char *const kinds[] = {
        [TEXTPROTO_WORD] = "a value without quotes",
        [TEXTPROTO_STRING] = "a string in quotes",
        [TEXTPROTO_MESSAGE] = "a message in braces",
    };
    uint64_t seen = 0;

    for (const struct textproto_field *field = fields; field; field = field->next) {
        const struct rule *rule = rules;

        reading->field = field;
        while (rule->name && strcmp(rule->name, field->name) != 0) {
            rule++;
        }
        if (!rule->name) {
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "unknown field \"%.100s\"",
                            field->name);
        }
        uint64_t bit = (uint64_t)1 << (rule - rules);
        if (seen & bit && !rule->repeats) {
            return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT, "%s is set twice", field->name);
        }
        seen |= bit;
        if (field->kind != rule->kind) {
            return mismatch(reading, field, kinds[rule->kind]);
        }
        if (rule->read && rule->read(reading, field)) {
            return reading->error->status;
        }
    }
    return OPD_OK;
}

static opd_status read_integer(const struct reading *reading, const struct textproto_field *field,
                               int64_t least, int64_t *value)
{
    char *end;

    errno = 0;
    *value = strtoll(field->text, &end, 0);
    if (*end || errno != 0 || *value < least) {
        return OPD_FAIL(reading->error, OPD_INVALID_ARGUMENT,
                        "%s must be a whole number of at least %d", field->name, (int)least);
    }
    return OPD_OK;
}

/* What opd does not do. */

static opd_status refuse(struct reading *reading, const struct textproto_field *field)
{
    reading->field = field;
    return OPD_FAIL(reading->error, OPD_UNSUPPORTED,
                    "%s is not supported, and the answers would differ without it", field->name);
}

static opd_status refuse_if_true(struct reading *reading, const struct textproto_field *field)
{
    const char *text = field->text;
    bool is_false = !strcmp(text, "false") || !strcmp(text, "False") || !strcmp(text, "f") ||
                    !strcmp(text, "0");

    return is_false ? OPD_OK : refuse(reading, field);
}

static opd_status refuse_if_filled(struct reading *reading, const struct textproto_field *field)
{
    return field->fields ? refuse(reading, field) : OPD_OK;
}

static opd_status read_backend(struct reading *reading, const struct textproto_field *field)
{
    const char *own = strcmp(field->name, "backend") == 0 ? "onnxruntime" : "onnxruntime_onnx";
    char text[128];

    if (strcmp(field->name, "platform") == 0 && strcmp(field->text, ENSEMBLE_PLATFORM) == 0) {
        reading->config->is_ensemble = true;
        return OPD_OK;
    }
    if (!field->text[0] || strcmp(field->text, own) == 0) {
        return OPD_OK;
    }
    text_escape(text, sizeof text, field->text, strlen(field->text));
    return OPD_FAIL(reading->error, OPD_UNSUPPORTED,
                    "%s is \"%s\", but opd serves only ONNX files, as \"%s\" does", field->name,
                    text, own);
}

static opd_status read_transactions(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {{"decoupled", refuse_if_true, TEXTPROTO_WORD, false}, {0}};

    return read_message(reading, field->fields, rules);
}

/* Versions and files. */

static opd_status read_count(struct reading *reading, const struct textproto_field *field)
{
    int64_t count;
    opd_status status = read_integer(reading, field, 1, &count);

    reading->config->latest = (size_t)count;
    return status;
}

static opd_status read_version(struct reading *reading, const struct textproto_field *field)
{
    struct triton_config *config = reading->config;

    config->versions =
        pool_grow(reading->pool, config->versions, config->version_count, sizeof(int64_t));
    return config->versions
               ? read_integer(reading, field, 1, &config->versions[config->version_count++])
               : OPD_FAIL(reading->error, OPD_OVERLOADED, "out of memory");
}

static opd_status read_latest(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {{"num_versions", read_count, TEXTPROTO_WORD, false}, {0}};

    return field->fields ? read_message(reading, field->fields, rules)
                         : mismatch(reading, field, "given num_versions");
}

static opd_status read_specific(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {{"versions", read_version, TEXTPROTO_WORD, true}, {0}};

    return field->fields ? read_message(reading, field->fields, rules)
                         : mismatch(reading, field, "given versions");
}

static opd_status read_policy(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {
        {"all", NULL, TEXTPROTO_MESSAGE, false},
        {"latest", read_latest, TEXTPROTO_MESSAGE, false},
        {"specific", read_specific, TEXTPROTO_MESSAGE, false},
        {0},
    };

    if (field->fields && field->fields->next) {
        return mismatch(reading, field, "only one of all, latest and specific");
    }
    /* Triton takes an empty policy for the latest version. */
    reading->config->latest = !field->fields;
    return read_message(reading, field->fields, rules);
}

static opd_status read_model_file(struct reading *reading, const struct textproto_field *field)
{
    if (path_leaves_folder(field->text)) {
        return mismatch(reading, field, "a relative path without \"..\"");
    }
    reading->config->model_file = field->text[0] ? field->text : triton_defaults.model_file;
    return OPD_OK;
}

/* Inputs and outputs. */

static bool has_own_shape(const struct textproto_field *port, const struct textproto_field *reshape)
{
    const struct textproto_field *size = textproto_find(port->fields, "dims");
    const struct textproto_field *other = textproto_find(reshape->fields, "shape");

    while (size && other && strcmp(size->text, other->text) == 0) {
        size = textproto_find(size->next, "dims");
        other = textproto_find(other->next, "shape");
    }
    return !size && !other;
}

static opd_status read_port(struct reading *reading, const struct textproto_field *field,
                            const struct rule *rules)
{
    const struct textproto_field *reshape = textproto_find(field->fields, "reshape");

    if (read_message(reading, field->fields, rules)) {
        return reading->error->status;
    }
    return !reshape || has_own_shape(field, reshape) ? OPD_OK : refuse(reading, reshape);
}

/* clang-format off */
#define PORT_RULES                                                                                 \
    {"name", NULL, TEXTPROTO_STRING, false},                                                       \
    {"data_type", NULL, TEXTPROTO_WORD, false},                                                    \
    {"dims", NULL, TEXTPROTO_WORD, true},                                                          \
    {"reshape", NULL, TEXTPROTO_MESSAGE, false},                                                   \
    {"is_shape_tensor", refuse_if_true, TEXTPROTO_WORD, false},                                    \
    {"is_non_linear_format_io", refuse_if_true, TEXTPROTO_WORD, false}
/* clang-format on */

static opd_status read_input(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {
        PORT_RULES,
        {"format", NULL, TEXTPROTO_WORD, false},
        {"optional", NULL, TEXTPROTO_WORD, false},
        {"allow_ragged_batch", refuse_if_true, TEXTPROTO_WORD, false},
        {0},
    };

    return read_port(reading, field, rules);
}

static opd_status read_output(struct reading *reading, const struct textproto_field *field)
{
    static const struct rule rules[] = {
        PORT_RULES, {"label_filename", NULL, TEXTPROTO_STRING, false}, {0}};
    struct triton_config *config = reading->config;
    const struct textproto_field *name = textproto_find(field->fields, "name");
    const struct textproto_field *file = textproto_find(field->fields, "label_filename");
    opd_status status = read_port(reading, field, rules);

    if (status || !file || !file->text[0]) {
        return status;
    }
    if (!name || !name->text[0]) {
        return mismatch(reading, field, "given a name");
    }
    config->labels =
        pool_grow(reading->pool, config->labels, config->label_count, sizeof *config->labels);
    if (!config->labels) {
        return OPD_FAIL(reading->error, OPD_OVERLOADED, "out of memory");
    }
    config->labels[config->label_count++] =
        (struct triton_labels){name->text, file->text, file->line};
    return OPD_OK;
}

static const struct rule model_rules[] = {
    {"platform", read_backend, TEXTPROTO_STRING, false},
    {"backend", read_backend, TEXTPROTO_STRING, false},
    {"version_policy", read_policy, TEXTPROTO_MESSAGE, false},
    {"default_model_filename", read_model_file, TEXTPROTO_STRING, false},
    {"input", read_input, TEXTPROTO_MESSAGE, true},
    {"output", read_output, TEXTPROTO_MESSAGE, true},

    {"batch_input", refuse, TEXTPROTO_MESSAGE, true},
    {"batch_output", refuse, TEXTPROTO_MESSAGE, true},
    {"cc_model_filenames", refuse, TEXTPROTO_MESSAGE, true},
    {"sequence_batching", refuse, TEXTPROTO_MESSAGE, false},
    {"ensemble_scheduling", NULL, TEXTPROTO_MESSAGE, false},
    {"model_operations", refuse_if_filled, TEXTPROTO_MESSAGE, false},
    {"model_repository_agents", refuse_if_filled, TEXTPROTO_MESSAGE, false},
    {"model_transaction_policy", read_transactions, TEXTPROTO_MESSAGE, false},

    {"name", NULL, TEXTPROTO_STRING, false},
    {"runtime", NULL, TEXTPROTO_STRING, false},
    {"max_batch_size", NULL, TEXTPROTO_WORD, false},
    {"dynamic_batching", NULL, TEXTPROTO_MESSAGE, false},
    {"instance_group", NULL, TEXTPROTO_MESSAGE, true},
    {"optimization", NULL, TEXTPROTO_MESSAGE, false},
    {"parameters", NULL, TEXTPROTO_MESSAGE, true},
    {"model_warmup", NULL, TEXTPROTO_MESSAGE, true},
    {"response_cache", NULL, TEXTPROTO_MESSAGE, false},
    {"metric_tags", NULL, TEXTPROTO_MESSAGE, true},
    {"model_metrics", NULL, TEXTPROTO_MESSAGE, false},
    {0},
};

opd_status triton_read(struct triton_config *config, const char *path, struct pool *pool,
                       opd_error *error)
{
    struct triton_config result = triton_defaults;
    struct reading reading = {.config = &result, .pool = pool, .error = error};
    const struct textproto_field *fields;

    *config = triton_defaults;
    if (textproto_read(path, pool, &fields, error)) {
        return error->status;
    }
    if (read_message(&reading, fields, model_rules)) {
        return error_prefix(error, "%s:%d: ", path, reading.field->line);
    }
    const struct textproto_field *steps = textproto_find(fields, "ensemble_scheduling");
    if (steps && !result.is_ensemble) {
        (void)mismatch(&reading, steps, "given with platform: \"" ENSEMBLE_PLATFORM "\"");
        return error_prefix(error, "%s:%d: ", path, steps->line);
    }
    *config = result;
    return OPD_OK;
}

bool triton_serves(const struct triton_config *config, int64_t version, size_t higher)
{
    bool named = config->version_count == 0;

    for (size_t i = 0; i < config->version_count; i++) {
        named |= config->versions[i] == version;
    }
    return named && (config->latest == 0 || higher < config->latest);
}
