#include "daemon/server/workers/greeting.h"

#include <stdio.h>
#include <string.h>

#include "proto/channel.h"

void greeting_init(struct greeting *greeting, const char *device)
{
    *greeting = (struct greeting){0};
    (void)snprintf(greeting->device, sizeof greeting->device, "%.*s", (int)strcspn(device, ":"),
                   device);
    pack_init(&greeting->cpu_features);
    pack_init(&greeting->ops);
}

void greeting_fini(struct greeting *greeting)
{
    pack_fini(&greeting->cpu_features);
    pack_fini(&greeting->ops);
}

static void read_text(const msgpack_object *object, char *text, size_t capacity)
{
    bool is_text = object && object->type == MSGPACK_OBJECT_STR;

    (void)snprintf(text, capacity, "%.*s", is_text ? (int)object->via.str.size : 0,
                   is_text ? object->via.str.ptr : "");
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
    if (kept->failed) {
        pack_fini(kept);
    }
    return kept->size > 0;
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
        unpack_message(&unpacked, ops->via.bin.ptr, ops->via.bin.size, CHANNEL_MAX_ITEMS, &error);
    msgpack_unpacked_destroy(&unpacked);
    if (status != OPD_OK) {
        return false;
    }
    pack_fini(kept);
    pack_raw(kept, NULL, ops->via.bin.ptr, ops->via.bin.size);
    if (kept->failed) {
        pack_fini(kept);
    }
    return kept->size > 0;
}

bool greeting_read(struct greeting *greeting, const msgpack_object *answer)
{
    if (!unpack_int(unpack_find(answer, "threads"), &greeting->threads) ||
        !keep_cpu_features(&greeting->cpu_features, unpack_find(answer, "cpu_features")) ||
        !keep_ops(&greeting->ops, unpack_find(answer, "ops"))) {
        return false;
    }
    read_text(unpack_find(answer, "device"), greeting->device, sizeof greeting->device);
    read_text(unpack_find(answer, "device_name"), greeting->device_name,
              sizeof greeting->device_name);
    if (!greeting->device[0]) {
        strcpy(greeting->device, "cpu");
    }
    return true;
}

bool greeting_has_same_ops(const struct greeting *greeting, const struct greeting *other)
{
    return greeting->ops.size == other->ops.size && greeting->ops.size > 0 &&
           memcmp(greeting->ops.data, other->ops.data, greeting->ops.size) == 0;
}

void greeting_pack(const struct greeting *greeting, struct pack *pack)
{
    pack_string(pack, "device", greeting->device[0] ? greeting->device : NULL);
    pack_string(pack, "device_name", greeting->device_name[0] ? greeting->device_name : NULL);
    pack_int(pack, "threads", greeting->threads);
    if (greeting->cpu_features.size > 0) {
        pack_raw(pack, "cpu_features", greeting->cpu_features.data, greeting->cpu_features.size);
    } else {
        pack_nil(pack, "cpu_features");
    }
}
