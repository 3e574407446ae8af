#include "daemon/relay/model_download.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "proto/util/folder.h"

struct model_download {
    const struct model_store *store;
    struct pair *pair;
    uv_loop_t *loop;
    model_download_done *done;
    void *context;
    int64_t id;
    struct pack load;
    atomic_bool cancelled;

    /* While `filled` is less than `wanted`, the loop fills the window. Otherwise a thread has it,
     * and all that follows. */
    size_t wanted;
    size_t filled;
    uv_work_t work;
    struct manifest manifest;
    uint64_t offset; /* of the window */
    bool stored;
    opd_error error;
    char window[];
};

/* The first step has no bytes yet. */
static opd_status advance(struct model_download *download, opd_error *error)
{
    struct manifest *manifest = &download->manifest;

    if (download->wanted == 0 &&
        model_store_has(download->store, manifest->digest, &download->cancelled)) {
        download->stored = true;
        return OPD_OK;
    }
    if (download->cancelled) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the transfer broke off");
    }
    if (download->wanted == 0 ? model_store_begin(download->store, manifest, error)
                              : manifest_transfer(manifest, download->offset, download->window,
                                                  download->wanted, true, error)) {
        return error->status;
    }
    download->offset += download->wanted;
    if (download->offset < manifest->size) {
        return OPD_OK;
    }
    if (model_store_commit(download->store, manifest, &download->cancelled, error)) {
        return error->status;
    }
    log_info("received the model %.12s, of %" PRIu64 " bytes", manifest->digest, manifest->size);
    download->stored = true;
    return OPD_OK;
}

static void run_step(uv_work_t *work)
{
    struct model_download *download = work->data;

    if (advance(download, &download->error)) {
        manifest_fini(&download->manifest);
        tree_remove(download->store->draft);
    }
}

static void on_step(uv_work_t *work, int status);

static void start_step(struct model_download *download)
{
    download->filled = download->wanted;
    (void)uv_queue_work(download->loop, &download->work, run_step, on_step);
}

static void download_free(struct model_download *download)
{
    manifest_fini(&download->manifest);
    pack_fini(&download->load);
    free(download);
}

static void on_step(uv_work_t *work, int status)
{
    struct model_download *download = work->data;
    struct pack want;

    (void)status;
    if (download->stored || download->error.status) {
        download->done(download->context, download->id, &download->load, &download->error);
        download_free(download);
    } else if (download->cancelled) {
        start_step(download);
    } else {
        download->wanted = size_min(LINK_WINDOW, download->manifest.size - download->offset);
        download->filled = 0;
        message_begin(&want, "want", download->id);
        pack_int(&want, "size", (int64_t)download->wanted);
        pack_end(&want);
        pair_send(download->pair, &want);
    }
}

bool model_download_expects(const struct model_download *download,
                            const struct link_message *message)
{
    return download && message_is(message, "data") && message_count(message, "id") == download->id;
}

opd_status model_download_take(struct model_download *download, const struct link_message *data,
                               opd_error *error)
{
    if (message_read_data(data, download->window, download->wanted, &download->filled, error)) {
        return error->status;
    }
    if (download->filled == download->wanted) {
        start_step(download);
    }
    return OPD_OK;
}

void model_download_cancel(struct model_download *download)
{
    download->cancelled = true;
    if (download->filled < download->wanted) {
        start_step(download);
    }
}

/* The load's other paths are on opd's machine. With a snapshot here, they only appear in messages.
 * The name, however, becomes part of a file's. */
static opd_status redirect_load(struct model_download *download, const struct link_message *offer,
                                opd_error *error)
{
    const msgpack_object *load = message_field(offer, "load");
    msgpack_object *snapshot = (msgpack_object *)unpack_find(load, "snapshot");
    const char *name = unpack_string(unpack_find(load, "name"), offer->unpacked.zone);
    char path[PATH_MAX];

    if (!snapshot || !name || strchr(name, '/')) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the load in an offer is malformed");
    }
    msgpack_object original = *snapshot;
    model_store_path(download->store, download->manifest.digest, path);
    *snapshot = (msgpack_object){MSGPACK_OBJECT_STR, {.str = {(uint32_t)strlen(path), path}}};
    pack_object(&download->load, load);
    *snapshot = original;
    return OPD_OK;
}

struct model_download *model_download_start(uv_loop_t *loop, const struct model_store *store,
                                            struct pair *pair, const struct link_message *offer,
                                            model_download_done *done, void *context,
                                            opd_error *error)
{
    struct model_download *download = malloc(sizeof *download + LINK_WINDOW);

    if (!download) {
        opd_error_set(error, OPD_OVERLOADED, "the relay is out of memory");
        return NULL;
    }
    *download = (struct model_download){.store = store,
                                        .pair = pair,
                                        .loop = loop,
                                        .done = done,
                                        .context = context,
                                        .id = message_count(offer, "id"),
                                        .work.data = download};
    if (manifest_unpack(&download->manifest, offer, error) ||
        redirect_load(download, offer, error)) {
        download_free(download);
        return NULL;
    }
    start_step(download);
    return download;
}
