#include "daemon/server/frontends/http/response.h"

#include <opd/tensor.h>

#include "daemon/server/frontends/oip/json_writer.h"

void response_fini(struct http_response *response)
{
    free(response->parts);
    free(response->heap);
    buffer_free(&response->text);
    buffer_free(&response->compressed);
    *response = (struct http_response){0};
}

const struct byte_span *response_body(const struct http_response *response, size_t *count)
{
    *count = response->parts ? response->part_count : 1;
    return response->parts ? response->parts : &response->whole;
}

size_t response_size(const struct http_response *response)
{
    size_t count;
    size_t size = 0;

    for (const struct byte_span *parts = response_body(response, &count); count > 0; count--) {
        size += parts[count - 1].size;
    }
    return size;
}

opd_status response_with_document(struct http_response *response, struct pack *pack,
                                  opd_error *error)
{
    struct json_writer writer = {0};
    msgpack_unpacked unpacked;

    msgpack_unpacked_init(&unpacked);
    if (!pack->failed &&
        msgpack_unpack_next(&unpacked, pack->data, pack->size, NULL) == MSGPACK_UNPACK_SUCCESS) {
        write_object(&writer, &unpacked.data);
        writer = (struct json_writer){.data = malloc(writer.size + 1), .capacity = writer.size + 1};
    }
    if (writer.data) {
        write_object(&writer, &unpacked.data);
        write_text(&writer, "\n");
        response->heap = writer.data;
        response->whole = (struct byte_span){writer.data, writer.size};
        response->type = TYPE_JSON;
    }
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(pack);
    return writer.data ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

/* As Triton has them. Any other is 500. */
static const unsigned codes[OPD_INTERNAL + 1] = {
    [OPD_INVALID_ARGUMENT] = 400, [OPD_FORMAT_MISMATCH] = 400,   [OPD_PERMISSION_DENIED] = 403,
    [OPD_NOT_FOUND] = 404,        [OPD_TOO_LARGE] = 413,         [OPD_UNSUPPORTED] = 501,
    [OPD_OVERLOADED] = 503,       [OPD_DEADLINE_EXCEEDED] = 503, [OPD_UNAVAILABLE] = 503,
};

void response_with_error(struct http_response *response, const opd_error *error, unsigned code,
                         bool is_deepstack)
{
    struct pack pack;

    response_fini(response);
    code = code || error->status > OPD_INTERNAL ? code : codes[error->status];
    response->code = code ? code : 500;
    pack_init(&pack);
    pack_map(&pack, NULL);
    if (is_deepstack) {
        pack_bool(&pack, "success", false);
    }
    pack_string(&pack, "error", error->message);
    if (is_deepstack) { /* CodeProject.AI's clients read a number */
        pack_int(&pack, "code", response->code);
    } else {
        pack_string(&pack, "code", opd_status_name(error->status));
    }
    pack_end(&pack);
    (void)response_with_document(response, &pack, NULL); /* the status alone must do */
}

/* Adds nothing if `value` is NULL. */
static bool add_header(struct MHD_Response *response, const char *name, const char *value)
{
    return !value || MHD_add_response_header(response, name, value) == MHD_YES;
}

/* libmicrohttpd copies the list, but not the bytes. */
static struct MHD_Response *create_response(const struct byte_span *parts, size_t count)
{
    struct MHD_IoVec *list = calloc(count, sizeof *list);

    if (!list) {
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        list[i] = (struct MHD_IoVec){parts[i].data, parts[i].size};
    }
    struct MHD_Response *built = MHD_create_response_from_iovec(list, (unsigned)count, NULL, NULL);
    free(list);
    return built;
}

enum MHD_Result response_queue(const struct http_response *response,
                               struct MHD_Connection *connection, bool last)
{
    struct byte_span compressed = {response->compressed.data, response->compressed.size};
    size_t count = 1;
    const struct byte_span *parts = compressed.size ? &compressed : response_body(response, &count);
    struct MHD_Response *built = create_response(parts, count);
    unsigned code = response->code ? response->code : MHD_HTTP_OK;
    char json_size[24];

    if (!built) {
        return MHD_NO;
    }
    (void)snprintf(json_size, sizeof json_size, "%zu", response->json_size);
    bool queued = add_header(built, "Content-Type", response->type) &&
                  add_header(built, "Content-Encoding",
                             compressed.size ? coding_name(response->coding) : NULL) &&
                  add_header(built, HEADER_JSON_SIZE, response->json_size ? json_size : NULL) &&
                  add_header(built, "Content-Security-Policy", response->policy) &&
                  add_header(built, "Allow", response->allow) &&
                  add_header(built, "WWW-Authenticate", code == 401 ? "Bearer" : NULL) &&
                  add_header(built, "Connection", last ? "close" : NULL) &&
                  MHD_queue_response(connection, code, built) == MHD_YES;
    MHD_destroy_response(built);
    return queued ? MHD_YES : MHD_NO;
}
