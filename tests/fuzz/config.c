/* A text file, as the daemon's config, as a model's settings, and as its tokens. */
#include <string.h>

#include "daemon/base/log.h"
#include "daemon/server/clients/access.h"
#include "daemon/server/config/flags.h"
#include "daemon/server/config/settings.h"
#include "proto/unpack.h"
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

static void read_settings(const struct config *config)
{
    struct settings settings;
    msgpack_unpacked unpacked;
    struct pack pack;
    opd_error error;

    if (!fuzz_check(settings_read(&settings, config, fuzz_folder(), "net", &error), &error)) {
        pack_init(&pack);
        pack_map(&pack, NULL);
        settings_pack(&settings, &pack);
        pack_end(&pack);
        REQUIRE(!unpack_message(&unpacked, pack.data, pack.size, SIZE_MAX, &error));
        msgpack_unpacked_destroy(&unpacked);
        pack_fini(&pack);
    }
    settings_fini(&settings);
}

static void read_tokens(const struct config *config)
{
    struct access access = {0};
    opd_error error;

    if (!fuzz_check(access_load(&access, config, &error), &error)) {
        REQUIRE(access_check(&access, RIGHT_USE, NULL, false, &error));
        REQUIRE(access_check(&access, RIGHT_USE, "", false, &error));
    }
    access_fini(&access);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char path[PATH_MAX];
    char *words[] = {"opd", "--token-file", path};
    struct config config;
    opd_error error;

    log_init("fuzz", OPD_LOG_ERROR);
    fuzz_write(path, "labels.txt", data, size);
    fuzz_write(path, "net.ini", data, size);
    read_config(path);
    REQUIRE(!flags_parse(&config, 3, words, &error));
    /* Settings name files, and those must be ours. */
    if (!memchr(data, '/', size)) {
        read_settings(&config);
    }
    read_tokens(&config);
    config_fini(&config);
    return 0;
}
