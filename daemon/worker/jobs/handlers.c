#include "daemon/worker/handlers.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "daemon/engine/buckets.h"
#include "daemon/registry/host.h"
#include "daemon/registry/team.h"
#include "daemon/worker/job.h"
#include "daemon/worker/ports.h"
#include "daemon/worker/warmup.h"
#include "proto/channel.h"
#include "proto/unpack.h"

struct loaded {
    int64_t number;
    int64_t version;
    struct model *model;
    struct loaded *next;
};

static const msgpack_object *field(const msgpack_unpacked *message, const char *key)
{
    return unpack_find(&message->data, key);
}

static const char *text_field(const msgpack_unpacked *message, const char *key)
{
    return unpack_string(field(message, key), message->zone);
}

static int64_t int_field(const msgpack_unpacked *message, const char *key)
{
    int64_t value = 0;

    return unpack_int(field(message, key), &value) ? value : 0;
}

static struct loaded **find_model(struct worker *worker, int64_t number)
{
    struct loaded **link = &worker->models;

    while (*link && (*link)->number != number) {
        link = &(*link)->next;
    }
    return link;
}

static opd_status on_hello(struct worker *worker, const msgpack_unpacked *message,
                           struct pack *answer, opd_error *error)
{
    const opd_host *host = &worker->host;
    const struct device *device = worker->registry.device;
    struct pack ops;

    (void)message;
    pack_string(answer, "device", device ? device->name : "cpu");
    pack_int(answer, "device_index", host->device_index);
    pack_string(answer, "device_name", device ? device->facts.name : cpu_name());
    pack_int(answer, "threads", host->threads);
    pack_array(answer, "cpu_features");
    for (uint64_t feature = 1; cpu_feature_name(feature); feature <<= 1) {
        if (host->cpu_features & feature) {
            pack_string(answer, NULL, cpu_feature_name(feature));
        }
    }
    pack_end(answer);

    pack_init(&ops);
    catalogue_pack(&worker->registry, &ops);
    void *to = ops.failed ? NULL : pack_bin(answer, "ops", ops.size);
    if (to) {
        memcpy(to, ops.data, ops.size);
    }
    pack_fini(&ops);
    return to ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status read_policy(struct model *model, const msgpack_unpacked *message,
                              opd_error *error)
{
    const msgpack_object *settings = field(message, "settings");
    const char *precision = unpack_string(unpack_find(settings, "precision"), message->zone);
    bool winograd = true;
    bool tf32 = false;

    (void)unpack_bool(unpack_find(settings, "winograd"), &winograd);
    (void)unpack_bool(unpack_find(settings, "tf32"), &tf32);
    (void)unpack_int(unpack_find(settings, "max_batch"), &model->max_batch);
    model->policy.excluded = winograd ? 0 : OPD_KERNEL_WINOGRAD;
    model->policy.options = tf32 ? OPD_CALL_TF32 : 0;
    return precision ? model_set_precision(model, precision, error) : OPD_OK;
}

static void record_models(struct worker *worker)
{
    engine_hold(&worker->engine);
    (void)pthread_mutex_lock(&worker->models_lock);
    for (struct loaded *one = worker->models; worker->registry.device && one; one = one->next) {
        model_record(one->model);
    }
    (void)pthread_mutex_unlock(&worker->models_lock);
    engine_release(&worker->engine);
}

static void warn_of_float32(const struct worker *worker, const struct model *model,
                            const char *name)
{
    opd_dtype narrow = model->policy.narrow;
    bool on_cpu = !model->policy.device;

    if (on_cpu && narrow == OPD_FLOAT16) {
        log_warning("model %s runs in float32: only a GPU has kernels for float16", name);
    } else if (on_cpu && !(worker->host.cpu_features & OPD_CPU_AVX512_BF16)) {
        log_warning("model %s runs in float32: bfloat16 needs AVX512-BF16, which this CPU lacks or "
                    "--cpu-mask hides",
                    name);
    } else {
        log_warning("model %s runs in float32: no kernel here gains from %s on it", name,
                    opd_dtype_name(narrow));
    }
}

static opd_status on_load(struct worker *worker, const msgpack_unpacked *message,
                          struct pack *answer, opd_error *error)
{
    struct onnx_source source = {text_field(message, "path"), text_field(message, "root"),
                                 text_field(message, "snapshot")};

    if (!source.path) {
        return OPD_FAIL(error, OPD_INTERNAL, "a load names no file");
    }
    struct loaded *loaded = malloc(sizeof *loaded);
    struct model *model = model_new(&worker->engine);
    const char *name = text_field(message, "name");
    bool made =
        loaded && model &&
        (!worker->state_folder || !name || tuning_init(&model->tuning, worker->state_folder, name));
    opd_status status = made ? OPD_OK : FAIL_NO_MEMORY(error);
    status = status ? status : read_policy(model, message, error);
    if (!status) {
        model->amend = ports_apply;
        model->amend_context = (void *)field(message, "settings");
        status = model_load(model, &source, worker->state_folder, error);
    }
    status = status ? status : warmup_apply(worker, model, field(message, "settings"), error);
    team_rest(&worker->host);
    if (status) {
        model_free(model);
        free(loaded);
    } else {
        ports_finish(model);
        if (model->policy.narrow && model->sample && !model->rounds) {
            warn_of_float32(worker, model, name ? name : source.path);
        }
        pack_map(answer, "interface");
        interface_pack(&model->interface, answer);
        interface_pack_labels(&model->interface, answer);
        pack_end(answer);
        (void)pthread_mutex_lock(&worker->models_lock);
        *loaded = (struct loaded){int_field(message, "model"), int_field(message, "version"), model,
                                  worker->models};
        worker->models = loaded;
        (void)pthread_mutex_unlock(&worker->models_lock);
    }
    record_models(worker);
    (void)malloc_trim(0);
    return status;
}

static opd_status on_unload(struct worker *worker, const msgpack_unpacked *message,
                            struct pack *answer, opd_error *error)
{
    (void)answer;
    (void)error;
    (void)pthread_mutex_lock(&worker->models_lock);
    struct loaded **link = find_model(worker, int_field(message, "model"));
    struct loaded *loaded = *link;
    *link = loaded ? loaded->next : NULL;
    (void)pthread_mutex_unlock(&worker->models_lock);
    if (loaded) {
        model_free(loaded->model);
        free(loaded);
        engine_trim(&worker->engine, 0);
        (void)malloc_trim(0);
    }
    return OPD_OK;
}

static opd_status on_job(struct worker *worker, const msgpack_unpacked *message,
                         struct pack *answer, opd_error *error)
{
    int64_t number = int_field(message, "model");

    (void)pthread_mutex_lock(&worker->models_lock);
    const struct loaded *loaded = *find_model(worker, number);
    (void)pthread_mutex_unlock(&worker->models_lock);
    if (number != 0 && !loaded) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the worker does not have the model");
    }
    engine_hold(&worker->engine);
    if (loaded) {
        model_follow_tuning(loaded->model);
    }
    struct job job = {.worker = worker,
                      .model = loaded ? loaded->model : NULL,
                      .version = loaded ? loaded->version : 0,
                      .max_batch = int_field(message, "max_batch"),
                      .id = int_field(message, "id"),
                      .progress_ns = int_field(message, "progress_ns")};
    opd_status status = job_run(&job, field(message, "items"), answer, error);
    engine_release(&worker->engine);
    team_rest(&worker->host);
    return status;
}

static opd_status handle(struct worker *worker, const msgpack_unpacked *message,
                         struct pack *answer, opd_error *error)
{
    static const struct {
        const char *type;
        opd_status (*handle)(struct worker *, const msgpack_unpacked *, struct pack *, opd_error *);
    } handlers[] = {
        {"job", on_job},
        {"load", on_load},
        {"unload", on_unload},
        {"hello", on_hello},
    };

    for (size_t i = 0; i < COUNT_OF(handlers); i++) {
        if (unpack_equals(field(message, "type"), handlers[i].type)) {
            return handlers[i].handle(worker, message, answer, error);
        }
    }
    return OPD_FAIL(error, OPD_INTERNAL, "the message has no known type");
}

void handlers_answer(struct worker *worker, const msgpack_unpacked *message, struct pack *answer)
{
    opd_error error;

    pack_init(answer);
    pack_map(answer, NULL);
    pack_int(answer, "id", int_field(message, "id"));
    opd_status status = handle(worker, message, answer, &error);
    if (!status && (answer->failed || answer->size > CHANNEL_MAX_MESSAGE / 2)) {
        status = OPD_FAIL(&error, OPD_TOO_LARGE, "the worker's answer passes the limit of %d bytes",
                          CHANNEL_MAX_MESSAGE / 2);
    }
    if (status) {
        pack_fini(answer);
        pack_init(answer);
        pack_map(answer, NULL);
        pack_int(answer, "id", int_field(message, "id"));
        pack_string(answer, "code", opd_status_name(status));
        pack_string(answer, "message", error.message);
    }
    if (worker->engine.offload.lost) {
        pack_bool(answer, "lost", true);
    }
    pack_end(answer);
}

void handlers_unload_all(struct worker *worker)
{
    while (worker->models) {
        struct loaded *loaded = worker->models;

        worker->models = loaded->next;
        model_free(loaded->model);
        free(loaded);
    }
}
