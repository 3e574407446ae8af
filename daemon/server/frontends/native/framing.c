#include "daemon/server/frontends/native/framing.h"

#include <assert.h>
#include <endian.h>
#include <string.h>

enum {
    IPC_DATA = 1,
    WORD = 4,
    ID_BIT = 0x80
};

const char framing_handshake[FRAMING_HANDSHAKE_SIZE] = {0, 'S', 'P', 0, 0, 0x31, 0, 0};
static const unsigned char client_handshake[FRAMING_HANDSHAKE_SIZE] = {0, 'S',  'P', 0,
                                                                       0, 0x30, 0,   0};

void framing_init(struct framing *framing, bool ipc)
{
    *framing = (struct framing){.ipc = ipc, .state = FRAMING_HANDSHAKE};
}

static void enter(struct framing *framing, enum framing_state state)
{
    framing->state = state;
    framing->filled = 0;
}

static void fail(struct framing *framing, const char *fault)
{
    enter(framing, FRAMING_BROKEN);
    framing->fault = fault;
}

static void expect_word(struct framing *framing)
{
    if (framing->left < WORD) {
        fail(framing, "a frame ends before its request id");
    } else if (framing->route.size == FRAMING_MAX_ROUTE) {
        fail(framing, "a frame has too many routing words; a request id has its top bit set");
    } else {
        enter(framing, FRAMING_ROUTE);
    }
}

static void take_handshake(struct framing *framing, unsigned char byte)
{
    if (byte != client_handshake[framing->filled++]) {
        fail(framing, "the greeting is not that of an nng REQ socket");
    } else if (framing->filled == sizeof client_handshake) {
        enter(framing, FRAMING_LENGTH);
    }
}

static void take_length(struct framing *framing, unsigned char byte)
{
    uint64_t length;

    framing->field[framing->filled++] = byte;
    if (framing->ipc && framing->field[0] != IPC_DATA) {
        fail(framing, "a frame on ipc does not start with byte 01");
    } else if (framing->filled == framing->ipc + sizeof length) {
        memcpy(&length, framing->field + framing->ipc, sizeof length);
        framing->left = be64toh(length);
        framing->route.size = 0;
        expect_word(framing);
    }
}

static void take_route(struct framing *framing, unsigned char byte)
{
    struct reply_address *route = &framing->route;

    route->bytes[route->size++] = byte;
    framing->left--;
    if (route->size % WORD != 0) {
        return;
    }
    if (route->bytes[route->size - WORD] & ID_BIT) {
        enter(framing, FRAMING_BODY);
    } else {
        expect_word(framing);
    }
}

size_t framing_feed(struct framing *framing, const char *bytes, size_t size)
{
    size_t taken = 0;

    while (taken < size && framing->state < FRAMING_BODY) {
        unsigned char byte = (unsigned char)bytes[taken++];

        if (framing->state == FRAMING_HANDSHAKE) {
            take_handshake(framing, byte);
        } else if (framing->state == FRAMING_LENGTH) {
            take_length(framing, byte);
        } else {
            take_route(framing, byte);
        }
    }
    return taken;
}

bool framing_advance(struct framing *framing, size_t size)
{
    assert(framing->state == FRAMING_BODY && size <= framing->left);
    framing->left -= size;
    if (framing->left == 0) {
        enter(framing, FRAMING_LENGTH);
    }
    return framing->left == 0;
}

bool framing_is_partway(const struct framing *framing)
{
    return framing->state == FRAMING_LENGTH ? framing->filled > 0
                                            : framing->state != FRAMING_BROKEN;
}

size_t framing_header(const struct framing *framing, const struct reply_address *route,
                      size_t body_size, char header[static FRAMING_MAX_HEADER])
{
    uint64_t length = htobe64(route->size + body_size);
    size_t size = 0;

    if (framing->ipc) {
        header[size++] = IPC_DATA;
    }
    memcpy(header + size, &length, sizeof length);
    size += sizeof length;
    memcpy(header + size, route->bytes, route->size);
    return size + route->size;
}
