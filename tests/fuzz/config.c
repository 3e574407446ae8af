/* A text file, as the daemon's config, as a model's settings and pipelines in both forms, and as
 * its tokens. The same text is also an error to redact, and the headers of a web page. */
#include <opd/tensor.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/server/config/ensemble.h"
#include "daemon/server/config/flags.h"
#include "daemon/server/config/pipeline_file.h"
#include "daemon/server/config/settings.h"
#include "daemon/server/config/triton_batching.h"
#include "daemon/server/core/access.h"
#include "daemon/server/core/redaction.h"
#include "daemon/server/frontends/http/origin_check.h"
#include "proto/msgpack/unpack.h"
#include "proto/util/folder.h"
#include "tests/fuzz/fuzz.h"

static void read_config(char *path)
{
    char *words[] = {"opd", "--config", path, "--workers", "2"};
    struct config config;
    opd_error error;

    if (!fuzz_check(flags_parse(&config, 5, words, &error), &error)) {
        REQUIRE(config.workers == 2 && config.max_batch >= 1 &&
                config.max_batch <= CONFIG_MAX_BATCH);
    } else {
        REQUIRE(strstr(error.message, path));
    }
    config_fini(&config);
}

/* Whatever a client may send for a port reaches the model with as many elements, and comes back. */
static void reshape_port(const struct triton_ports *ports, const struct triton_port *port)
{
    struct triton_shape shape = port->is_input ? port->client : port->model;
    opd_tensor tensor;
    opd_error error;

    for (int axis = 0; axis < shape.rank; axis++) {
        shape.sizes[axis] = shape.sizes[axis] == PORT_FREE ? axis + 1 : shape.sizes[axis];
    }
    if (opd_tensor_init(&tensor, NULL, OPD_UINT8, shape.rank, shape.sizes, OPD_CONTIGUOUS,
                        &error)) {
        return;
    }
    size_t bytes = opd_tensor_bytes(&tensor);
    opd_status status =
        port->is_input ? triton_ports_take(ports, port->name, &tensor, &error)
                       : triton_ports_give(ports, port->name, strlen(port->name), &tensor, &error);
    REQUIRE(fuzz_check(status, &error) || opd_tensor_bytes(&tensor) == bytes);
}

static void use_triton(const struct triton_config *triton, struct pack *pack)
{
    static const char *const reported[] = {"version_policy", "dynamic_batching", "instance_group",
                                           "model_warmup"};
    struct port port = {.name = "x", .dtype = OPD_FLOAT32, .rank = 2, .shape = {PORT_FREE, 3}};
    struct interface interface = {
        .inputs = &port, .input_count = 1, .outputs = &port, .output_count = 1};
    opd_error error;

    for (size_t i = 0; i < COUNT_OF(reported); i++) {
        triton_schema_pack(triton->fields, reported[i], pack);
        REQUIRE(triton_batching_wait(triton->fields, (int64_t)i, 1000).timeout_us >= 0);
    }
    for (size_t i = 0; i < triton->ports.count; i++) {
        reshape_port(&triton->ports, &triton->ports.items[i]);
    }
    (void)fuzz_check(triton_ports_fit(&triton->ports, &interface, &error), &error);
}

static void read_settings(const struct config *config, const char *name)
{
    struct dependencies dependencies = {0};
    struct settings_file place = {.root = fuzz_folder(), .dependencies = &dependencies};
    struct settings settings;
    msgpack_unpacked unpacked;
    struct pack pack;
    opd_error error;

    if (!fuzz_check(settings_read(&settings, config, name, place, &error), &error)) {
        pack_init(&pack);
        pack_map(&pack, NULL);
        settings_pack(&settings, &pack);
        if (settings.triton) {
            use_triton(settings.triton, &pack);
        }
        pack_end(&pack);
        REQUIRE(!unpack_message(&unpacked, pack.data, pack.size, SIZE_MAX, &error));
        msgpack_unpacked_destroy(&unpacked);
        pack_fini(&pack);
    }
    settings_fini(&settings);
    dependencies_fini(&dependencies);
}

/* Whatever is accepted can run to its end, and can be described. */
static void read_pipeline(const char *path, opd_status (*read)(struct pipeline *, opd_error *))
{
    struct pipeline *pipeline = pipeline_new(path);
    struct pack pack;
    opd_error error;

    REQUIRE(pipeline);
    if (!fuzz_check(read(pipeline, &error), &error)) {
        REQUIRE(pipeline->step_count > 0 && !pipeline_check_order(pipeline, &error));
        (void)fuzz_check(
            pipeline_check_nesting(&(struct named_pipeline){"a", 1, pipeline, false}, 1, &error),
            &error);
        pack_init(&pack);
        pack_map(&pack, NULL);
        pipeline_pack(pipeline, &pack);
        pack_end(&pack);
        REQUIRE(!pack.failed);
        pack_fini(&pack);
    }
    pipeline_free(pipeline);
}

static void read_tokens(const struct config *config)
{
    struct access access = {0};
    opd_error error;

    (void)fuzz_check(access_load(&access, config, &error), &error);
    REQUIRE(access_check(&access, RIGHT_USE, NULL, false, &error));
    REQUIRE(access_check(&access, RIGHT_USE, "", false, &error));
    access_fini(&access);
}

static void read_as_text(const struct config *config, const uint8_t *data, size_t size)
{
    static const struct redaction redaction = {.folders = {"/srv/my models/", "."}, .count = 2};
    char *text = strndup((const char *)data, size);
    opd_error error;

    REQUIRE(text);
    (void)fuzz_check(origin_check(config, true, text, NULL, &error), &error);
    (void)fuzz_check(origin_check(config, false, NULL, text, &error), &error);
    redact_text(&redaction, text);
    REQUIRE(strlen(text) <= size);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[PATH_MAX];
    char *words[] = {"opd", "--token-file", path};
    struct config config;
    opd_error error;

    log_init("fuzz", OPD_LOG_ERROR);
    (void)snprintf(path, sizeof path, "%s/triton", fuzz_folder());
    folder_make(path);
    fuzz_write(path, "triton/" TRITON_CONFIG, data, size);
    fuzz_write(path, "triton/labels.txt", (const uint8_t *)"a\nb\n", 4);
    fuzz_write(path, "labels.txt", data, size);
    fuzz_write(path, "net.ini", data, size);
    read_config(path);
    read_pipeline(path, pipeline_file_read);
    read_pipeline(path, ensemble_read);
    REQUIRE(!flags_parse(&config, 3, words, &error));
    /* Settings name files, and those must be ours. */
    if (!memchr(data, '/', size)) {
        read_settings(&config, "net");
        read_settings(&config, "triton");
    }
    read_tokens(&config);
    read_as_text(&config, data, size);
    config_fini(&config);
    return 0;
}
