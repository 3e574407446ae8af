#include "daemon/server/frontends/oip/results.h"

#include <inttypes.h>
#include <stdlib.h>

#include "proto/msgpack/unpack.h"

static struct byte_span text_of(const msgpack_object *object)
{
    bool is_text = object && object->type == MSGPACK_OBJECT_STR;

    return is_text ? (struct byte_span){object->via.str.ptr, object->via.str.size}
                   : (struct byte_span){0};
}

static opd_status malformed(opd_error *error)
{
    return OPD_FAIL(error, OPD_INTERNAL, "the worker's reply is malformed");
}

static opd_status read_tensor(struct infer_result *result, const msgpack_object *object,
                              const struct inference *inference, opd_error *error)
{
    const struct infer_layout *layout = inference->reorder;
    opd_tensor *tensor = &result->tensor;

    if (!object || unpack_tensor(object, TENSOR_IN_REPLY, SIZE_MAX, tensor, error) != OPD_OK ||
        !opd_tensor_is_dense(tensor,
                             tensor->rank == layout->rank ? layout->format : OPD_CONTIGUOUS)) {
        return malformed(error);
    }
    result->bytes = (struct byte_span){tensor->data, opd_tensor_bytes(tensor)};
    if (triton_ports_give(inference->ports, result->name.data, result->name.size, tensor, error)) {
        return error->status;
    }
    if (layout->rank > 0 && layout->rank == tensor->rank) {
        if (!opd_tensor_is_dense(tensor, layout->format)) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "output \"%.*s\": " TRITON_RESHAPE_NEEDS,
                            (int)result->name.size, result->name.data);
        }
        int64_t channels = tensor->shape[1];

        memmove(tensor->shape + 1, tensor->shape + 2, (size_t)(tensor->rank - 2) * sizeof channels);
        tensor->shape[tensor->rank - 1] = channels;
    }
    if (!result->binary && !result->classes && !datatype_has_elements(tensor->dtype)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "output \"%.*s\": JSON cannot carry %s; ask for it as binary data",
                        (int)result->name.size, result->name.data, datatype_name(tensor->dtype));
    }
    return OPD_OK;
}

/* "score:index:label", as Triton has it; before it its length, or around it quotes. */
static void write_class(struct json_writer *writer, const msgpack_object *class, opd_dtype dtype,
                        bool binary)
{
    bool is_float = dtype == OPD_FLOAT32 || dtype == OPD_FLOAT64 || !datatype_has_elements(dtype);
    struct byte_span label = text_of(unpack_find(class, "label"));
    char numbers[400];
    double score = 0;
    int64_t index = 0;

    (void)unpack_double(unpack_find(class, "score"), &score);
    (void)unpack_int(unpack_find(class, "index"), &index);
    (void)snprintf(numbers, sizeof numbers, "%.*f:%" PRId64 "%s", is_float ? 6 : 0, score, index,
                   label.size > 0 ? ":" : "");
    if (binary) {
        uint32_t size = (uint32_t)(strlen(numbers) + label.size);

        write_bytes(writer, &size, sizeof size);
        write_text(writer, numbers);
        write_bytes(writer, label.data, label.size);
    } else {
        write_format(writer, "\"%s", numbers);
        write_escaped(writer, label.data, label.size);
        write_text(writer, "\"");
    }
}

void results_write_classes(struct json_writer *writer, const struct infer_result *result)
{
    const msgpack_object_array *samples = items_of(result->classes);

    for (uint32_t sample = 0; sample < samples->size; sample++) {
        const msgpack_object_array *classes = items_of(&samples->ptr[sample]);

        for (uint32_t i = 0; i < classes->size; i++) {
            write_text(writer, !result->binary && sample + i > 0 ? "," : "");
            write_class(writer, &classes->ptr[i], result->tensor.dtype, result->binary);
        }
    }
}

/* Puts the classes in the tensor's place. Only a model that batches shows the axis of one sample.
 */
static void settle_classes(struct json_writer *writer, struct infer_result *result, bool batches)
{
    const msgpack_object_array *samples = items_of(result->classes);
    opd_tensor *tensor = &result->tensor;
    size_t start = writer->size;

    tensor->rank = samples->size != 1 || batches ? 2 : 1;
    tensor->shape[0] = samples->size;
    tensor->shape[tensor->rank - 1] = samples->size > 0 ? items_of(samples->ptr)->size : 0;
    if (result->binary) {
        results_write_classes(writer, result);
        result->bytes.data = writer_is_full(writer) ? NULL : writer->data + start;
        result->bytes.size = writer->size - start;
    }
}

static opd_status find_result(const struct inference *inference, const msgpack_object *reply,
                              size_t index, struct infer_result *result, opd_error *error)
{
    const msgpack_object *outputs = unpack_find(reply, "outputs");

    if (inference->output_count == 0) {
        const msgpack_object_kv *pair = &outputs->via.map.ptr[index];

        *result = (struct infer_result){.name = text_of(&pair->key), .binary = inference->binary};
        return read_tensor(result, &pair->val, inference, error);
    }
    const struct infer_output *output = &inference->outputs[index];
    *result = (struct infer_result){
        .name = {output->name, strlen(output->name)},
        .binary = output->binary,
        .classes = unpack_find(unpack_find(reply, "classes"), output->name),
    };
    return read_tensor(result, unpack_find(outputs, output->name), inference, error);
}

static bool is_map(const msgpack_object *object)
{
    return object && object->type == MSGPACK_OBJECT_MAP;
}

opd_status results_read(struct infer_results *results, const struct inference *inference,
                        const msgpack_object *reply, struct json_writer *writer, opd_error *error)
{
    const msgpack_object *outputs = unpack_find(reply, "outputs");

    *results = (struct infer_results){.info = unpack_find(reply, "info")};
    if (!is_map(outputs) || !is_map(results->info)) {
        return malformed(error);
    }
    results->count = inference->output_count ? inference->output_count : outputs->via.map.size;
    results->items = calloc(results->count + 1, sizeof *results->items);
    opd_status status = results->items ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");

    for (size_t i = 0; status == OPD_OK && i < results->count; i++) {
        status = find_result(inference, reply, i, &results->items[i], error);
        if (status == OPD_OK && results->items[i].classes) {
            settle_classes(writer, &results->items[i], inference->batches);
        }
    }
    return status;
}

bool results_show(const msgpack_object_kv *info)
{
    return info->val.type != MSGPACK_OBJECT_NIL && !unpack_equals(&info->key, "version");
}
