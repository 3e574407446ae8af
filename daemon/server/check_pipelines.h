/* What --check-config can tell of the pipelines in a folder, without loading a model. */
#ifndef SERVER_CHECK_PIPELINES_H
#define SERVER_CHECK_PIPELINES_H

#include "daemon/server/config/config.h"
#include "daemon/server/models/folder_listing.h"

/* Logs each fault in a pipeline's files, each missing member and each cycle, and counts them. */
size_t check_pipelines(const struct config *config, const struct listing *listing);

#endif
