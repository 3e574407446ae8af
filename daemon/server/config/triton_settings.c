#include "daemon/server/config/triton_settings.h"

#include <opd/tensor.h>
#include <string.h>

#include "proto/util/text.h"

static bool is_only_for_cpu(const struct textproto_field *fields)
{
    bool all = textproto_find(fields, "instance_group");

    FOR_EACH_FIELD (group, fields, "instance_group") {
        all &= strcmp(triton_text(group->fields, "kind"), "KIND_CPU") == 0;
    }
    return all;
}

/* A sample is what a client would send, so it is checked and reshaped alike. */
static opd_status read_sample(const struct triton_ports *ports, const struct textproto_field *entry,
                              int64_t batch_size, struct named_shape *named, opd_error *error)
{
    const char *name = triton_text(entry->fields, "key");
    struct triton_shape shape;
    opd_tensor tensor;

    if (!name[0] || snprintf(named->input, SHAPE_MAX_NAME, "%s", name) >= SHAPE_MAX_NAME) {
        return triton_mismatch(entry, "given an input's name of 1 to 127 bytes as its key", error);
    }
    if (triton_ports_read_shape(ports, triton_message(entry->fields, "value"), "dims", &shape,
                                error)) {
        return error->status;
    }
    if (ports->max_batch_size > 0) {
        shape.sizes[0] = batch_size > 0 ? batch_size : 1;
    }
    if (opd_tensor_init(&tensor, NULL, OPD_UINT8, shape.rank, shape.sizes, OPD_CONTIGUOUS, error) ||
        triton_ports_take(ports, name, &tensor, error)) {
        return error_prefix(error, "%d: model_warmup's input \"%s\": ", entry->line, name);
    }
    named->rank = tensor.rank;
    memcpy(named->sizes, tensor.shape, sizeof named->sizes);
    return OPD_OK;
}

static opd_status read_warmup(const struct triton_config *config, struct shapes *shapes,
                              opd_error *error)
{
    size_t set = 0;

    FOR_EACH_FIELD (warmup, config->fields, "model_warmup") {
        size_t count = shapes->count;

        FOR_EACH_FIELD (entry, warmup->fields, "inputs") {
            if (count == SHAPES_MAX) {
                return OPD_OK;
            }
            shapes->items[count].set = set;
            if (read_sample(&config->ports, entry, triton_integer(warmup->fields, "batch_size"),
                            &shapes->items[count++], error)) {
                return error->status;
            }
        }
        shapes->count = count;
        set++;
    }
    return OPD_OK;
}

opd_status triton_settings_read(struct triton_settings *settings,
                                const struct triton_config *config, opd_error *error)
{
    const struct textproto_field *batching = triton_message(config->fields, "dynamic_batching");
    const struct textproto_field *policy = triton_message(batching, "default_queue_policy");

    *settings = (struct triton_settings){
        .max_batch = (size_t)triton_integer(config->fields, "max_batch_size"),
        .max_delay_us = (size_t)triton_integer(batching, "max_queue_delay_microseconds"),
        .max_queue = (size_t)triton_integer(policy, "max_queue_size"),
        .only_cpu = is_only_for_cpu(config->fields),
    };
    /* Triton would complete the file first, and so know whether the samples have a batch axis. */
    return config->ports.max_batch_size < 0 ? OPD_OK
                                            : read_warmup(config, &settings->warmup_shapes, error);
}
