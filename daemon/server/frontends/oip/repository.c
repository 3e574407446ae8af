/* The model repository extension. */
#include "daemon/server/core/list.h"
#include "daemon/server/frontends/oip/documents.h"
#include "daemon/server/frontends/oip/fields.h"

/* Version 0 is left out, and stands for all. */
static void pack_entry(struct pack *pack, const char *name, int64_t version, const char *state,
                       const char *reason)
{
    pack_map(pack, NULL);
    pack_string(pack, "name", name);
    if (version > 0) {
        pack_version(pack, "version", version);
    }
    pack_string(pack, "state", state);
    pack_string(pack, "reason", reason);
    pack_end(pack);
}

static void pack_listed(const struct document_query *query, struct pack *pack,
                        struct served_model *model)
{
    static const char *const states[] = {
        [MODEL_LOADING] = "LOADING",
        [MODEL_READY] = "READY",
        [MODEL_FAILED] = "UNAVAILABLE",
    };
    const struct served_model *newest = model_newest(model);
    opd_error reason = newest->state == MODEL_FAILED ? newest->error : (opd_error){0};

    api_redact(query->api, query->caller, query->token, &reason);
    pack_entry(pack, model->name, model->version, states[model->state], reason.message);
}

struct index {
    const struct models *models;
    struct pack *pack;
};

static void pack_unloaded(void *context, const char *name, int64_t version)
{
    const struct index *index = context;

    if (!models_get(index->models, name, version)) {
        pack_entry(index->pack, name, version, "UNAVAILABLE", "unloaded");
    }
}

void document_index(const struct document_query *query, struct pack *pack)
{
    const struct models *models = query->api->models;
    const struct listing *listing = &query->api->lifecycle.watch.last;
    struct index index = {models, pack};

    FOR_EACH_IN_TAILQ (model, &models->all, link) {
        if (!query->only_ready || model->state == MODEL_READY) {
            pack_listed(query, pack, model);
        }
    }
    if (query->only_ready) {
        return;
    }
    if (!models->unloaded.by_default) {
        unloaded_each(&models->unloaded, pack_unloaded, &index);
        return;
    }
    for (size_t i = 0; i < listing->count; i++) {
        const struct listing_entry *entry = &listing->entries[i];

        if (unloaded_has(&models->unloaded, entry->name, entry->version)) {
            pack_unloaded(&index, entry->name, entry->version);
        }
    }
}

opd_status repository_check_parameter(const char *key, opd_error *error)
{
    if (strcmp(key, "config") == 0 || strncmp(key, "file:", strlen("file:")) == 0) {
        return OPD_FAIL(error, OPD_UNSUPPORTED, "%.200s: " ONLY_FROM_FOLDER, key);
    }
    return OPD_OK;
}
