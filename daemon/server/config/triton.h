/* What Triton's config.pbtxt says of a model. A file is refused if it asks for something that would
 * change the answers, and that opd does not do. What only tunes Triton is passed over. */
#ifndef SERVER_CONFIG_TRITON_H
#define SERVER_CONFIG_TRITON_H

#include <opd/types.h>

#include "daemon/base/pool.h"

#define TRITON_CONFIG "config.pbtxt"

struct triton_labels {
    const char *output;
    const char *file; /* relative to the configuration's folder */
    int line;
};

struct triton_config {
    const char *model_file; /* in each version's folder */
    bool is_ensemble;       /* which has no such file, and which ensemble.h reads */

    /* The version policy. With neither, every version is served. */
    size_t latest;
    int64_t *versions;
    size_t version_count;

    struct triton_labels *labels;
    size_t label_count;
};

/* That of a model without the file. */
extern const struct triton_config triton_defaults;

/* The result lives in `pool`. After a failure it is triton_defaults. */
opd_status triton_read(struct triton_config *config, const char *path, struct pool *pool,
                       opd_error *error);

/* Whether the policy serves a version, given how many higher ones there are. */
bool triton_serves(const struct triton_config *config, int64_t version, size_t higher);

#endif
