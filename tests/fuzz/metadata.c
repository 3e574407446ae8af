/* A model's metadata: lines of a key, a space and a value, most of which are Python's literals. */
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"
#include "daemon/worker/tasks/python_literal.h"
#include "daemon/worker/tasks/ultralytics.h"
#include "tests/fuzz/fuzz.h"

/* Whatever is accepted is well-formed msgpack. */
static void check_literal(const char *text)
{
    char *exact = fuzz_copy(text, strlen(text) + 1);
    msgpack_unpacked unpacked;
    struct pack pack;
    opd_error error;

    pack_init(&pack);
    pack_map(&pack, NULL);
    bool valid = python_literal_pack(exact, &pack, "value");
    pack_end(&pack);
    REQUIRE(unpack_message(&unpacked, pack.data, pack.size, pack.size, &error) == OPD_OK);
    REQUIRE(unpacked.data.via.map.size == valid);
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(&pack);
    free(exact);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size);
    struct metadata_entry entries[16];
    struct interface interface = {.metadata = entries};
    struct ultralytics result;
    struct pool pool = {0};
    opd_error error;

    for (char *rest = text; rest && interface.metadata_count < COUNT_OF(entries);) {
        char *value = strsep(&rest, "\n");
        const char *key = strsep(&value, " ");

        entries[interface.metadata_count++] = (struct metadata_entry){key, value ? value : ""};
        check_literal(value ? value : key);
    }
    REQUIRE(ultralytics_read(&result, &interface, &pool, &error) == OPD_OK);
    for (int64_t i = 0; i < result.task.classes; i++) {
        /* A byte that is not UTF-8 becomes U+FFFD, which has three. */
        REQUIRE(!result.names[i] || strlen(result.names[i]) <= 3 * size);
    }
    REQUIRE(!result.task.type || result.preprocess.multiple > 0);
    pool_fini(&pool);
    free(text);
    return 0;
}
