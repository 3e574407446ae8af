/* Puts the daemon's parts together, and starts and stops them. All run in one libuv loop.
 *
 *     front end -> api -> scheduler -> supervisor -> worker, job -> link -> opd-worker
 *
 * Callbacks only record what happened. Work is handed out in one place, just before the loop
 * sleeps, so requests that arrive together share a batch without waiting for it. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "daemon/server/models/model_table.h"

/* Serves until SIGTERM or SIGINT. False, with the cause in the log, if it could not. */
bool server_run(const struct config *config);

typedef void server_report(const struct models *models, void *context);

/* Loads the models without listening, reports them once none is loading, and stops. False if it did
 * not get that far. */
bool server_try(const struct config *config, server_report *report, void *context);

#endif
