/* The outputs of a native reply, as the protocol shows them. A worker wrote the reply, so its form
 * is checked as it is read. Any thread may call these. */
#ifndef SERVER_FRONTENDS_OIP_RESULTS_H
#define SERVER_FRONTENDS_OIP_RESULTS_H

#include "daemon/server/frontends/oip/inference.h"
#include "daemon/server/frontends/oip/json_writer.h"

/* None, if the object is NULL or no array. */
static inline const msgpack_object_array *items_of(const msgpack_object *object)
{
    static const msgpack_object_array none;

    return object && object->type == MSGPACK_OBJECT_ARRAY ? &object->via.array : &none;
}

/* One output of the response. */
struct infer_result {
    struct byte_span name;
    bool binary;
    const msgpack_object *classes; /* for each sample a list; or NULL for the tensor */
    opd_tensor tensor;             /* with the shape that the client sees */
    struct byte_span bytes;
};

struct infer_results {
    struct infer_result *items; /* for the caller to free, whatever the result */
    size_t count;
    const msgpack_object *info; /* a map */
};

/* Tensors stay in the reply, and binary classes go to the writer. While that is full, they have a
 * size but no data. */
opd_status results_read(struct infer_results *results, const struct inference *inference,
                        const msgpack_object *reply, struct json_writer *writer, opd_error *error);

/* As binary elements, or as JSON strings with commas between them. */
void results_write_classes(struct json_writer *writer, const struct infer_result *result);

/* Whether this entry of `info` is one of the response's parameters. */
bool results_show(const msgpack_object_kv *info);

#endif
