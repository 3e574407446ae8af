#include "daemon/worker/jobs/handlers.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/cpu_features.h"
#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/registry/host.h"
#include "daemon/registry/thread_pool.h"
#include "daemon/worker/jobs/list_ops.h"
#include "daemon/worker/jobs/warmup.h"
#include "daemon/worker/tasks/ports.h"
#include "proto/msgpack/unpack.h"

struct loaded {
    int64_t number;
    int64_t version;
    struct model *model;
    struct loaded *next;
};

static struct loaded **find_model(struct worker_process *worker, int64_t number)
{
    struct loaded **link = &worker->models;

    while (*link && (*link)->number != number) {
        link = &(*link)->next;
    }
    return link;
}

static opd_status on_hello(struct worker_process *worker, struct pack *answer, opd_error *error)
{
    const opd_host *host = &worker->host;
    const struct device *device = worker->registry.device;
    struct pack ops;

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
    list_ops_pack(&worker->registry, &ops);
    void *to = ops.failed ? NULL : pack_bin(answer, "ops", ops.size);
    if (to) {
        memcpy(to, ops.data, ops.size);
    }
    pack_fini(&ops);
    return to ? OPD_OK : FAIL_NO_MEMORY(error);
}

static opd_status read_policy(struct model *model, const struct link_message *message,
                              opd_error *error)
{
    const msgpack_object *settings = message_field(message, "settings");
    const char *precision =
        unpack_string(unpack_find(settings, "precision"), message->unpacked.zone);
    bool winograd = true;
    bool tf32 = false;

    (void)unpack_bool(unpack_find(settings, "winograd"), &winograd);
    (void)unpack_bool(unpack_find(settings, "tf32"), &tf32);
    (void)unpack_int(unpack_find(settings, "max_batch"), &model->max_batch);
    (void)unpack_bool(message_field(message, "small_weights"), &model->policy.small_weights);
    (void)unpack_bool(message_field(message, "waking"), &model->waking);
    model->policy.excluded = winograd ? 0 : OPD_KERNEL_WINOGRAD;
    model->policy.options = tf32 ? OPD_CALL_TF32 : 0;
    return precision ? model_set_precision(model, precision, error) : OPD_OK;
}

static void warn_of_float32(const struct worker_process *worker, const struct model *model,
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

static opd_status on_load(struct worker_process *worker, const struct link_message *message,
                          struct pack *answer, opd_error *error)
{
    struct onnx_source source = {message_text(message, "path"), message_text(message, "root"),
                                 message_text(message, "snapshot")};

    if (!source.path) {
        return OPD_FAIL(error, OPD_INTERNAL, "a load names no file");
    }
    size_t refusals = memory_refusals();
    struct loaded *loaded = malloc(sizeof *loaded);
    struct model *model = model_new(&worker->engine);
    const char *name = message_text(message, "name");
    int64_t version = message_count(message, "version");
    opd_status status = loaded && model ? OPD_OK : FAIL_NO_MEMORY(error);
    if (!status && worker->state_folder && name) {
        status = tuning_init(&model->tuning, worker->state_folder, name, error);
    }
    status = status ? status : read_policy(model, message, error);
    if (!status) {
        model->amend = ports_apply;
        model->amend_context = (void *)message_field(message, "settings");
        status = model_load(model, &source, worker->state_folder, error);
    }
    status =
        status ? status : warmup_apply(worker, model, message_field(message, "settings"), error);
    thread_pool_sleep(&worker->host);
    /* Other models and requests may give that memory back, so opd is to try again. */
    if (status == OPD_TOO_LARGE && memory_refusals() != refusals) {
        status = error->status = OPD_OVERLOADED;
    }
    if (status) {
        model_free(model);
        free(loaded);
    } else {
        ports_finish(model);
        if (model->policy.narrow && model->sample && !model->rounds && !model->waking) {
            warn_of_float32(worker, model, name ? name : source.path);
        }
        struct model_bytes bytes = model_measure(model);
        pack_int(answer, "private_bytes", (int64_t)bytes.own);
        pack_int(answer, "shared_bytes", (int64_t)bytes.shared);
        pack_map(answer, "interface");
        interface_pack(&model->interface, answer);
        interface_pack_labels(&model->interface, answer);
        interface_pack_metadata(&model->interface, answer);
        pack_end(answer);
        (void)pthread_mutex_lock(&worker->models_lock);
        *loaded = (struct loaded){message_count(message, "model"), version > 0 ? version : 0, model,
                                  worker->models};
        worker->models = loaded;
        (void)pthread_mutex_unlock(&worker->models_lock);
    }
    executor_record_pinned(&worker->engine);
    (void)malloc_trim(0);
    return status;
}

static void unload(struct worker_process *worker, int64_t number)
{
    (void)pthread_mutex_lock(&worker->models_lock);
    struct loaded **link = find_model(worker, number);
    struct loaded *loaded = *link;
    *link = loaded ? loaded->next : NULL;
    (void)pthread_mutex_unlock(&worker->models_lock);
    if (loaded) {
        model_free(loaded->model);
        free(loaded);
        engine_trim(&worker->engine, 0);
        (void)malloc_trim(0);
    }
}

opd_status worker_run_job(struct worker_process *worker, int64_t number, struct worker_job *job,
                          opd_error *error)
{
    (void)pthread_mutex_lock(&worker->models_lock);
    const struct loaded *loaded = *find_model(worker, number);
    (void)pthread_mutex_unlock(&worker->models_lock);
    if (number != 0 && !loaded) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the worker does not have the model");
    }
    job->worker = worker;
    job->model = loaded ? loaded->model : NULL;
    job->version = loaded ? loaded->version : 0;
    job_run(job);
    /* Whoever holds the lock is planning, and reports afterwards. An operator's model may be gone.
     */
    if (loaded && pthread_mutex_trylock(&job->model->plans.lock) == 0) {
        job->model_bytes = model_measure(job->model);
        (void)pthread_mutex_unlock(&job->model->plans.lock);
    }
    return OPD_OK;
}

opd_status handlers_answer(struct worker_process *worker, const struct link_message *message,
                           struct pack *answer, opd_error *error)
{
    if (message_is(message, "load")) {
        return on_load(worker, message, answer, error);
    }
    if (message_is(message, "unload")) {
        unload(worker, message_count(message, "model"));
        return OPD_OK;
    }
    if (message_is(message, "hello")) {
        return on_hello(worker, answer, error);
    }
    return OPD_FAIL(error, OPD_INTERNAL, "the message has no known type");
}

void handlers_unload_all(struct worker_process *worker)
{
    while (worker->models) {
        unload(worker, worker->models->number);
    }
}
