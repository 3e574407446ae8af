#include "daemon/server/http/answer.h"

#include <inttypes.h>
#include <opd/tensor.h>

#include "daemon/server/http/writer.h"

void answer_fini(struct answer *answer)
{
    free(answer->parts);
    free(answer->heap);
    buffer_free(&answer->text);
    buffer_free(&answer->compressed);
    *answer = (struct answer){0};
}

const struct MHD_IoVec *answer_body(const struct answer *answer, size_t *count)
{
    *count = answer->parts ? answer->part_count : 1;
    return answer->parts ? answer->parts : &answer->whole;
}

size_t answer_size(const struct answer *answer)
{
    size_t count;
    size_t size = 0;

    for (const struct MHD_IoVec *parts = answer_body(answer, &count); count > 0; count--) {
        size += parts[count - 1].iov_len;
    }
    return size;
}

static void write_document(struct writer *writer, const msgpack_object *document)
{
    write_object(writer, document);
    write_text(writer, "\n");
}

bool answer_with_document(struct answer *answer, struct pack *pack)
{
    struct writer writer = {0};
    msgpack_unpacked unpacked;

    msgpack_unpacked_init(&unpacked);
    if (!pack->failed &&
        msgpack_unpack_next(&unpacked, pack->data, pack->size, NULL) == MSGPACK_UNPACK_SUCCESS) {
        write_document(&writer, &unpacked.data);
        writer = (struct writer){.data = malloc(writer.size), .capacity = writer.size};
    }
    if (writer.data) {
        write_document(&writer, &unpacked.data);
        answer->heap = writer.data;
        answer->whole = (struct MHD_IoVec){writer.data, writer.size};
        answer->type = TYPE_JSON;
    }
    msgpack_unpacked_destroy(&unpacked);
    pack_fini(pack);
    return writer.data != NULL;
}

void pack_version(struct pack *pack, const char *key, int64_t version)
{
    char text[24];

    (void)snprintf(text, sizeof text, "%" PRId64, version);
    pack_string(pack, key, text);
}

/* As Triton has them. */
static unsigned code_of(opd_status status)
{
    switch (status) {
    case OPD_INVALID_ARGUMENT:
    case OPD_FORMAT_MISMATCH:
        return 400;
    case OPD_PERMISSION_DENIED:
        return 403;
    case OPD_NOT_FOUND:
        return 404;
    case OPD_TOO_LARGE:
        return 413;
    case OPD_UNSUPPORTED:
        return 501;
    case OPD_OVERLOADED:
    case OPD_DEADLINE_EXCEEDED:
    case OPD_UNAVAILABLE:
        return 503;
    default:
        return 500;
    }
}

void answer_with_error(struct answer *answer, const opd_error *error)
{
    struct pack pack;

    answer_fini(answer);
    answer->code = code_of(error->status);
    pack_init(&pack);
    pack_map(&pack, NULL);
    pack_string(&pack, "error", error->message);
    pack_string(&pack, "code", opd_status_name(error->status));
    pack_end(&pack);
    (void)answer_with_document(answer, &pack); /* the status alone must do */
}

/* Adds nothing if `value` is NULL. */
static bool add_header(struct MHD_Response *response, const char *name, const char *value)
{
    return !value || MHD_add_response_header(response, name, value) == MHD_YES;
}

enum MHD_Result answer_queue(const struct answer *answer, struct MHD_Connection *connection,
                             bool last)
{
    struct MHD_IoVec compressed = {answer->compressed.data, answer->compressed.size};
    size_t count = 1;
    const struct MHD_IoVec *parts = compressed.iov_len ? &compressed : answer_body(answer, &count);
    struct MHD_Response *response =
        MHD_create_response_from_iovec(parts, (unsigned)count, NULL, NULL);
    unsigned code = answer->code ? answer->code : MHD_HTTP_OK;
    char json_size[24];

    if (!response) {
        return MHD_NO;
    }
    (void)snprintf(json_size, sizeof json_size, "%zu", answer->json_size);
    bool queued = add_header(response, "Content-Type", answer->type) &&
                  add_header(response, "Content-Encoding",
                             compressed.iov_len ? coding_name(answer->coding) : NULL) &&
                  add_header(response, HEADER_JSON_SIZE, answer->json_size ? json_size : NULL) &&
                  add_header(response, "Allow", answer->allow) &&
                  add_header(response, "WWW-Authenticate", code == 401 ? "Bearer" : NULL) &&
                  add_header(response, "Connection", last ? "close" : NULL) &&
                  MHD_queue_response(connection, code, response) == MHD_YES;
    MHD_destroy_response(response);
    return queued ? MHD_YES : MHD_NO;
}
