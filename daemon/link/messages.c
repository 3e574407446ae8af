#include "daemon/link/messages.h"

#include <inttypes.h>

opd_status message_parse(struct link_message *message, const void *data, size_t size,
                         opd_error *error)
{
    message->data = data;
    message->size = size;
    return unpack_message(&message->unpacked, data, size, LINK_MAX_ITEMS, error);
}

void message_fini(struct link_message *message)
{
    msgpack_unpacked_destroy(&message->unpacked);
}

const msgpack_object *message_field(const struct link_message *message, const char *key)
{
    return unpack_find(&message->unpacked.data, key);
}

bool message_is(const struct link_message *message, const char *type)
{
    return unpack_equals(message_field(message, "type"), type);
}

int64_t message_count(const struct link_message *message, const char *key)
{
    int64_t value = -1;

    return unpack_int(message_field(message, key), &value) && value >= 0 ? value : -1;
}

const char *message_text(const struct link_message *message, const char *key)
{
    return unpack_string(message_field(message, key), message->unpacked.zone);
}

void message_begin(struct pack *pack, const char *type, int64_t id)
{
    pack_init(pack);
    pack_map(pack, NULL);
    if (type) {
        pack_string(pack, "type", type);
    }
    pack_int(pack, "id", id);
}

void message_put_failure(struct pack *pack, const opd_error *error)
{
    pack_string(pack, "code", opd_status_name(error->status));
    pack_string(pack, "message", error->message);
}

void message_write_data(struct pack *pack, int64_t id, size_t item, struct bytes *rest)
{
    struct bytes chunk = bytes_part(*rest, 0, LINK_CHUNK);

    message_begin(pack, "data", id);
    pack_int(pack, "item", (int64_t)item);
    void *to = pack_bin(pack, "bytes", chunk.size);
    if (to) {
        memcpy(to, chunk.data, chunk.size);
    }
    pack_end(pack);
    *rest = bytes_from(*rest, chunk.size);
}

opd_status message_read_data(const struct link_message *message, char *to, size_t capacity,
                             size_t *filled, opd_error *error)
{
    const msgpack_object *bytes = message_field(message, "bytes");
    size_t size = bytes && bytes->type == MSGPACK_OBJECT_BIN ? bytes->via.bin.size : 0;

    if (size == 0 || size > capacity - *filled) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%zu bytes came where at most %zu were due",
                        size, capacity - *filled);
    }
    if (to) {
        memcpy(to + *filled, bytes->via.bin.ptr, size);
    }
    *filled += size;
    return OPD_OK;
}

void message_begin_greeting(struct pack *pack)
{
    message_begin(pack, "greet", 0);
    pack_int(pack, "version", LINK_VERSION);
    pack_string(pack, "software", PACKAGE_VERSION);
}

opd_status message_check_greeting(const struct link_message *message, const char *peer,
                                  const char *self, opd_error *error)
{
    const char *software = message_text(message, "software");
    int64_t version = message_count(message, "version");

    if (!message_is(message, "greet")) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s did not start with a greeting", peer);
    }
    if (version != LINK_VERSION) {
        return OPD_FAIL(error, OPD_UNSUPPORTED,
                        "%s is release %.40s with channel version %" PRId64 ", and %s is "
                        "release " PACKAGE_VERSION " with version %d; install the same on both",
                        peer, software ? software : "?", version, self, LINK_VERSION);
    }
    return OPD_OK;
}
