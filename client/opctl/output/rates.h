/* What a daemon did between two of its `stats` replies. */
#ifndef OPCTL_OUTPUT_RATES_H
#define OPCTL_OUTPUT_RATES_H

#include <jansson.h>

/* The result of `opctl top --json`, without its `url` and `ready`. If the daemon restarted in
 * between, or `before` is NULL, it covers the time since the daemon's start. */
json_t *rates_between(const json_t *before, const json_t *after);

#endif
