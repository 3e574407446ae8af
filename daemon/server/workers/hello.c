#include "daemon/server/workers/hello.h"

#include <stdio.h>
#include <string.h>

#include "daemon/link/messages.h"

void hello_fini(struct worker_hello *hello)
{
    pack_fini(&hello->cpu_features);
    pack_fini(&hello->ops);
}

static void read_text(const msgpack_object *object, char *text, size_t capacity)
{
    bool is_text = object && object->type == MSGPACK_OBJECT_STR;

    (void)snprintf(text, capacity, "%.*s", is_text ? (int)object->via.str.size : 0,
                   is_text ? object->via.str.ptr : "");
}

static bool is_whole(struct pack *kept)
{
    if (kept->failed) {
        pack_fini(kept);
    }
    return kept->size > 0;
}

static bool keep_cpu_features(struct pack *kept, const msgpack_object *names)
{
    char name[32];

    if (!names || names->type != MSGPACK_OBJECT_ARRAY) {
        return false;
    }
    pack_fini(kept);
    pack_array(kept, NULL);
    for (uint32_t i = 0; i < names->via.array.size; i++) {
        read_text(&names->via.array.ptr[i], name, sizeof name);
        pack_string(kept, NULL, name);
    }
    pack_end(kept);
    return is_whole(kept);
}

static bool keep_ops(struct pack *kept, const msgpack_object *ops)
{
    msgpack_unpacked unpacked;
    opd_error error;

    if (!ops || ops->type != MSGPACK_OBJECT_BIN) {
        return false;
    }
    /* Clients may get it as it is. */
    opd_status status =
        unpack_message(&unpacked, ops->via.bin.ptr, ops->via.bin.size, LINK_MAX_ITEMS, &error);
    msgpack_unpacked_destroy(&unpacked);
    if (status != OPD_OK) {
        return false;
    }
    pack_fini(kept);
    pack_raw(kept, NULL, ops->via.bin.ptr, ops->via.bin.size);
    return is_whole(kept);
}

bool hello_read(struct worker_hello *hello, const msgpack_object *answer)
{
    if (!unpack_int(unpack_find(answer, "threads"), &hello->threads) ||
        !keep_cpu_features(&hello->cpu_features, unpack_find(answer, "cpu_features")) ||
        !keep_ops(&hello->ops, unpack_find(answer, "ops"))) {
        return false;
    }
    read_text(unpack_find(answer, "device"), hello->device, sizeof hello->device);
    read_text(unpack_find(answer, "device_name"), hello->device_name, sizeof hello->device_name);
    if (!hello->device[0]) {
        strcpy(hello->device, "cpu");
    }
    return true;
}

bool hello_has_same_ops(const struct worker_hello *hello, const struct worker_hello *other)
{
    return hello->ops.size == other->ops.size && hello->ops.size > 0 &&
           memcmp(hello->ops.data, other->ops.data, hello->ops.size) == 0;
}

void hello_pack(const struct worker_hello *hello, struct pack *pack)
{
    pack_string(pack, "device", hello->device[0] ? hello->device : NULL);
    pack_string(pack, "device_name", hello->device_name[0] ? hello->device_name : NULL);
    pack_int(pack, "threads", hello->threads);
    if (hello->cpu_features.size > 0) {
        pack_raw(pack, "cpu_features", hello->cpu_features.data, hello->cpu_features.size);
    } else {
        pack_nil(pack, "cpu_features");
    }
}
