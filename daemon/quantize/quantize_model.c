#include "daemon/quantize/quantize_model.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/quantize/calibration.h"
#include "daemon/quantize/opset.h"
#include "daemon/quantize/pictures.h"
#include "daemon/quantize/qdq.h"
#include "daemon/quantize/sensitivity.h"
#include "daemon/quantize/weights.h"
#include "proto/util/file.h"
#include "proto/util/text.h"

enum {
    MAX_JOB_BYTES = 1 << 30,
    LEAST_PICTURES = 8,
    HOLD_OUT_EVERY = 4,
};

/* Shares of the model's work. */
#define SMALL_LAYER 0.0005
#define SMALL_HEAD 0.02

static const char *const cause_names[] = {
    [FLOAT_ASKED] = "asked",           [FLOAT_HEAD] = "head",
    [FLOAT_SOFTMAX] = "softmax",       [FLOAT_SMALL] = "small",
    [FLOAT_NOT_FINITE] = "not_finite", [FLOAT_SENSITIVE] = "sensitive",
};

/* NULL for anything but a bin that ends in a NUL. */
static const char *text_of(const msgpack_object *object)
{
    bool is_text = object && object->type == MSGPACK_OBJECT_BIN && object->via.bin.size > 0 &&
                   object->via.bin.ptr[object->via.bin.size - 1] == '\0';

    return is_text ? object->via.bin.ptr : NULL;
}

/* ---- Pictures ---- */

static opd_status check_picture(const struct quantizer *quantizer, const char *path,
                                opd_error *error)
{
    struct pool pool = {0};
    opd_tensor *inputs;
    opd_status status = picture_load_inputs(quantizer->engine->host, &quantizer->interface, path,
                                            &pool, &inputs, error);

    pool_fini(&pool);
    return status;
}

static opd_status choose_pictures(struct quantizer *quantizer, const msgpack_object *job,
                                  struct pack *reply, opd_error *error)
{
    const msgpack_object *paths = unpack_find(job, "pictures");
    struct pool *pool = &quantizer->file.pool;
    const char *path;
    const char *unreadable = NULL;
    opd_error fault;
    int64_t *held_out = NULL;
    size_t held_out_count = 0;
    size_t taken = 0;
    int64_t most = 0;
    bool listed = true;

    (void)unpack_int(unpack_find(job, "max_pictures"), &most);
    pack_array(reply, "unreadable");
    for (uint32_t i = 0; taken < (size_t)most && (path = text_of(unpack_item(paths, i))); i++) {
        quantizer_tell_progress(quantizer, "Reading pictures", taken,
                                size_min((size_t)most, paths->via.array.size));
        if (check_picture(quantizer, path, error)) {
            unreadable = path;
            fault = *error;
            pack_map(reply, NULL);
            pack_int(reply, "index", i);
            pack_string(reply, "message", fault.message);
            pack_end(reply);
        } else if (++taken % HOLD_OUT_EVERY == 0) {
            listed &= POOL_APPEND(pool, held_out, held_out_count, i);
        } else {
            listed &= POOL_APPEND(pool, quantizer->pictures, quantizer->picture_count, path);
        }
    }
    pack_end(reply);
    pack_ints(reply, "held_out", held_out_count, held_out);
    pack_int(reply, "calibrated", (int64_t)quantizer->picture_count);
    if (taken < LEAST_PICTURES) {
        opd_error_set(error, OPD_INVALID_ARGUMENT,
                      "quantising needs at least %d readable pictures, and has %zu", LEAST_PICTURES,
                      taken);
        if (unreadable) {
            error_append(error, "; %s: %s", unreadable, fault.message);
        }
        return error->status;
    }
    return listed ? OPD_OK : FAIL_NO_MEMORY(error);
}

/* ---- Layers ---- */

static opd_status keep_asked_layers(struct network *network, const msgpack_object *patterns,
                                    opd_error *error)
{
    const char *pattern;

    for (uint32_t i = 0; (pattern = text_of(unpack_item(patterns, i))); i++) {
        bool matched = false;

        for (size_t j = 0; j < network->layer_count; j++) {
            const char *name = network->layers[j].node->base.name;

            if (strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0) {
                network->layers[j].float_cause = FLOAT_ASKED;
                matched = true;
            }
        }
        if (!matched) {
            return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                            "--keep-float \"%.200s\" matches no layer; the first is \"%.200s\"",
                            pattern, network->layers[0].node->base.name);
        }
    }
    return OPD_OK;
}

/* A head regresses boxes or pixels, which want more than 8 bits, and is seldom much of the work. A
 * classifier's one matrix product is left to the trials. */
static opd_status round_layers(struct quantizer *quantizer, opd_error *error)
{
    struct network *network = &quantizer->network;
    size_t last_count = 0;
    size_t rounded = 0;

    for (size_t i = 0; i < network->layer_count; i++) {
        last_count += network->layers[i].is_last;
    }
    for (size_t i = 0; i < network->layer_count; i++) {
        struct quant_layer *layer = &network->layers[i];
        bool is_head = layer->is_last && (layer->is_convolution || last_count > 1);

        quantizer_tell_progress(quantizer, "Rounding weights", i, network->layer_count);
        if (layer->float_cause != FLOAT_NOT) {
            continue;
        }
        if (layer->work < (is_head ? SMALL_HEAD : SMALL_LAYER)) {
            layer->float_cause = is_head ? FLOAT_HEAD : FLOAT_SMALL;
        } else if (weights_round(network, layer, error)) {
            return error->status;
        }
        rounded += layer->float_cause == FLOAT_NOT;
    }
    if (rounded == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "no layer is left to quantise: each is kept in float, or meets numbers "
                        "that are not finite");
    }
    return OPD_OK;
}

static void pack_layers(const struct network *network, struct pack *reply)
{
    int64_t int8_count = 0;

    pack_array(reply, "float_layers");
    for (size_t i = 0; i < network->layer_count; i++) {
        const struct quant_layer *layer = &network->layers[i];

        if (layer->float_cause == FLOAT_NOT) {
            int8_count++;
            continue;
        }
        pack_map(reply, NULL);
        pack_string(reply, "name", layer->node->base.name);
        pack_string(reply, "op", layer->node->base.op);
        pack_string(reply, "cause", cause_names[layer->float_cause]);
        pack_end(reply);
    }
    pack_end(reply);
    pack_int(reply, "int8_layers", int8_count);
}

/* ---- The job ---- */

static opd_status run_job(struct quantizer *quantizer, const char *path, const msgpack_object *job,
                          struct pack *reply, opd_error *error)
{
    struct folding folding = {quantizer->engine->registry, quantizer->engine->max_bytes, NULL,
                              false};
    struct network *network = &quantizer->network;
    struct onnx_file *file = &quantizer->file;

    pack_success(reply);
    bool failed = onnx_file_read(file, path, error) ||
                  network_init(network, file, &folding, error) || opset_raise(file, error) ||
                  keep_asked_layers(network, unpack_find(job, "keep_float"), error) ||
                  choose_pictures(quantizer, job, reply, error) || calibrate(quantizer, error) ||
                  round_layers(quantizer, error) || keep_sensitive_layers(quantizer, error) ||
                  qdq_write(network, file, quantizer->output, error);
    if (failed) {
        pack_fini(reply);
        pack_init(reply);
    } else {
        pack_layers(network, reply);
        pack_end(reply);
    }
    network_fini(network);
    onnx_file_fini(file);
    return failed ? error_prefix(error, "%s: ", path) : OPD_OK;
}

opd_status quantize_model(struct engine *engine, const char *path, const char *job, FILE *progress,
                          struct pack *reply, opd_error *error)
{
    struct quantizer quantizer = {.engine = engine, .progress = progress};
    msgpack_unpacked unpacked;
    char *message;
    size_t size;

    if (file_load(job, MAX_JOB_BYTES, &message, &size, error)) {
        return error->status;
    }
    opd_status status = unpack_message(&unpacked, message, size, size, error);
    if (!status) {
        quantizer.output = text_of(unpack_find(&unpacked.data, "output"));
        status = quantizer.output
                     ? interface_unpack(&quantizer.interface, unpack_find(&unpacked.data, "model"),
                                        unpacked.zone, error)
                     : OPD_FAIL(error, OPD_INTERNAL, "the job names no output");
    }
    status = status ? status : run_job(&quantizer, path, &unpacked.data, reply, error);
    msgpack_unpacked_destroy(&unpacked);
    free(message);
    return status;
}
