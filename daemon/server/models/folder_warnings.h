/* Tells the log what in the models folder is not served, so that nobody believes that it is. */
#ifndef SERVER_MODELS_FOLDER_WARNINGS_H
#define SERVER_MODELS_FOLDER_WARNINGS_H

#include "daemon/server/models/reconcile.h"

/* Logs the warnings about one name, or all for NULL, now. */
void warnings_log(const struct reconciler *reconciler, struct listing *listing, const char *name);

/* Logs each warning once, when it has lasted too long to come from a copy that is under way.
 * Returns whether none is left to log. */
bool warnings_log_news(const struct reconciler *reconciler, const struct folder_scan *scan);

#endif
