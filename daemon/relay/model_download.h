/* Fetches an offered model from opd into the store, unless the store has it. All work on the disk
 * happens on a thread of the pool, so that jobs pass meanwhile. */
#ifndef RELAY_MODEL_DOWNLOAD_H
#define RELAY_MODEL_DOWNLOAD_H

#include "daemon/link/pair.h"
#include "daemon/relay/model_store.h"

struct model_download;

/* The last event, even after cancelling. `load` is the offer's load, for the stored snapshot; the
 * callee may take it over. `error` has OPD_OK if the model is there. */
typedef void model_download_done(void *context, int64_t id, struct pack *load,
                                 const opd_error *error);

/* NULL on failure, and then no event follows. Only one may use a store at a time. */
struct model_download *model_download_start(uv_loop_t *loop, const struct model_store *store,
                                            struct pair *pair, const struct link_message *offer,
                                            model_download_done *done, void *context,
                                            opd_error *error);

/* Whether a message is `data` for this download, which may be NULL. */
bool model_download_expects(const struct model_download *download,
                            const struct link_message *message);
opd_status model_download_take(struct model_download *download, const struct link_message *data,
                               opd_error *error);

/* It no longer uses its connection, and soon ends. */
void model_download_cancel(struct model_download *download);

#endif
