/* Offers a model's snapshot to a relay, and reads the parts that the relay asks for.
 *
 * Only a model's graph tells which files belong to it, and opd never parses one. So a snapshot that
 * no local worker has made is made by opd-check. */
#ifndef LINK_MODEL_UPLOAD_H
#define LINK_MODEL_UPLOAD_H

#include "daemon/link/pair.h"

struct model_upload;

/* `id` is that of the load. Neither comes from inside one of the calls below. */
struct model_upload_events {
    /* The bytes hold until the next model_upload_read(). */
    void (*part)(void *context, int64_t id, struct bytes bytes);

    /* No offer was sent. A later failure ends the connection instead. */
    void (*failure)(void *context, int64_t id, const opd_error *error);
};

/* Sends the `offer` for this load once the snapshot is there and hashed. NULL if out of memory. */
struct model_upload *model_upload_start(uv_loop_t *loop, struct pair *pair,
                                        const struct link_message *load,
                                        const struct model_upload_events *events, void *context);

/* Reads the next part. False if it is busy, or `size` is out of bounds. */
bool model_upload_read(struct model_upload *upload, int64_t size);

/* Stops it, and frees it as soon as it can. No event follows. Takes NULL. */
void model_upload_close(struct model_upload *upload);

#endif
