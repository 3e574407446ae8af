#include "daemon/server/frontends/oip/native_call.h"

#include <assert.h>

#include "proto/msgpack/unpack.h"

enum {
    MOST_REPLY_ITEMS = 8 << 20, /* a million classes */
};

void native_begin_request(struct pack *pack, const char *method, const char *token,
                          const char *model, int64_t version)
{
    pack_map(pack, NULL);
    pack_int(pack, "v", PROTOCOL_VERSION);
    pack_string(pack, "method", method);
    pack_string(pack, "token", token);
    if (model) {
        pack_string(pack, "model", model);
    }
    if (version) {
        pack_int(pack, "version", version);
    }
}

struct rpc_call *native_call_new(struct rpc_caller *caller, const char *method, const char *token,
                                 const char *model, int64_t version, opd_error *error)
{
    char message[4096];
    struct pack pack;
    size_t room = 0;

    pack_init_fixed(&pack, message, sizeof message);
    native_begin_request(&pack, method, token, model, version);
    pack_end(&pack);
    if (pack.failed) {
        opd_error_set(error, OPD_INVALID_ARGUMENT, "the model's name is too long");
        return NULL;
    }
    struct rpc_call *call = call_new(caller, pack.size, error);
    char *space = call ? call_space(call, &room, error) : NULL;
    if (!space) {
        call_free(call);
        return NULL;
    }
    /* A message this small has all of its room from the start. */
    assert(room == pack.size);
    memcpy(space, message, pack.size);
    call_fill(call, pack.size);
    return call;
}

opd_status native_message_new(struct body_buffer *message, struct memory_budget *memory,
                              opd_error *error)
{
    size_t limit = memory->config->max_message_bytes;

    if (message->size > limit) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the inputs make a message of %zu bytes; the limit is %zu "
                        "(--max-message-bytes)",
                        message->size, limit);
    }
    opd_status status = buffer_new(message, memory, FOR_REQUEST, message->size, error);
    return status || message->block ? status : budget_exhausted(memory, error);
}

opd_status native_place_message(const struct inference *inference, struct memory_budget *memory,
                                struct body_buffer *body, struct body_buffer *message, bool *heavy,
                                opd_error *error)
{
    size_t size = message->size;

    if (size <= memory->config->max_message_bytes && body->block &&
        size <= BUFFER_LEAD + body->size && inference_packs_in_place(inference)) {
        *message = (struct body_buffer){
            .data = body->data + body->size - size,
            .capacity = size,
            .block = body->block,
        };
        *body = (struct body_buffer){0};
        *heavy = size - inference->inputs[inference->input_count - 1].source.size > LIGHT_COPY;
        return OPD_OK;
    }
    *heavy = size > LIGHT_COPY || inference_coded_size(inference) > LIGHT_TEXT;
    return native_message_new(message, memory, error);
}

opd_status native_read_reply(const struct rpc_reply *reply, msgpack_unpacked *unpacked,
                             opd_error *error)
{
    opd_status status = unpack_message(unpacked, reply->data, reply->size, MOST_REPLY_ITEMS, error);
    const msgpack_object *failure = status ? NULL : unpack_find(&unpacked->data, "error");

    if (!failure) {
        return status;
    }
    status = unpack_failure(failure, error);
    return status ? status : OPD_FAIL(error, OPD_INTERNAL, "the reply is malformed");
}
