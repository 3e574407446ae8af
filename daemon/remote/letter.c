#include "daemon/remote/letter.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "proto/channel.h"

struct letter *letter_new(enum frame_kind kind, size_t size)
{
    struct letter *letter = malloc(sizeof *letter + FRAME_HEADER + size);
    uint32_t length = htobe32((uint32_t)size);

    if (letter) {
        *letter = (struct letter){.kind = kind, .body = letter->frame + FRAME_HEADER, .size = size};
        letter->frame[0] = (char)kind;
        memcpy(letter->frame + 1, &length, sizeof length);
    }
    return letter;
}

struct letter *letter_from_bytes(const void *message, size_t size)
{
    struct letter *letter = letter_new(FRAME_MESSAGE, size);

    if (letter) {
        memcpy(letter->body, message, size);
    }
    return letter;
}

struct letter *letter_from_pack(struct pack *pack)
{
    struct letter *letter = pack->failed ? NULL : letter_from_bytes(pack->data, pack->size);

    pack_fini(pack);
    return letter;
}

struct letter *letter_repack(const struct letter *letter)
{
    msgpack_sbuffer bytes;
    msgpack_packer packer;

    msgpack_sbuffer_init(&bytes);
    msgpack_packer_init(&packer, &bytes, msgpack_sbuffer_write);
    struct letter *repacked = msgpack_pack_object(&packer, letter->unpacked.data) == 0
                                  ? letter_from_bytes(bytes.data, bytes.size)
                                  : NULL;
    msgpack_sbuffer_destroy(&bytes);
    return repacked;
}

opd_status letter_parse(struct letter *letter, opd_error *error)
{
    if (!letter) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "out of memory");
    }
    return unpack_message(&letter->unpacked, letter->body, letter->size, CHANNEL_MAX_ITEMS, error);
}

opd_status letter_open(const char header[static FRAME_HEADER], struct letter **letter,
                       opd_error *error)
{
    char kind = header[0];
    uint32_t length;

    memcpy(&length, header + 1, sizeof length);
    if (kind != FRAME_BEAT && kind != FRAME_MESSAGE && kind != FRAME_CARGO &&
        kind != FRAME_PARCEL) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a frame of no known kind came");
    }
    if (be32toh(length) > CHANNEL_MAX_MESSAGE) {
        return OPD_FAIL(error, OPD_TOO_LARGE, "a frame of %u bytes came; the limit is %d",
                        be32toh(length), CHANNEL_MAX_MESSAGE);
    }
    *letter = letter_new((enum frame_kind)kind, be32toh(length));
    return *letter ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

void letter_free(struct letter *letter)
{
    if (letter) {
        msgpack_unpacked_destroy(&letter->unpacked);
        free(letter);
    }
}

const msgpack_object *letter_field(const struct letter *letter, const char *key)
{
    return unpack_find(&letter->unpacked.data, key);
}

int64_t letter_count(const struct letter *letter, const char *key)
{
    int64_t value = -1;

    return unpack_int(letter_field(letter, key), &value) && value >= 0 ? value : -1;
}

bool letter_is(const struct letter *letter, const char *type)
{
    return unpack_equals(letter_field(letter, "type"), type);
}

void message_begin(struct pack *pack, const char *type)
{
    pack_init(pack);
    pack_map(pack, NULL);
    if (type) {
        pack_string(pack, "type", type);
    }
}

void message_put_failure(struct pack *pack, const opd_error *error)
{
    pack_string(pack, "code", opd_status_name(error->status));
    pack_string(pack, "message", error->message);
}

opd_status letter_failure(const struct letter *letter, opd_error *error)
{
    return unpack_failure(&letter->unpacked.data, error);
}
