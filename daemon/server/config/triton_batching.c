#include "daemon/server/config/triton_batching.h"

#include <string.h>

static bool only_delays(const struct textproto_field *policy)
{
    return strcmp(triton_text(policy, "timeout_action"), "DELAY") == 0;
}

opd_status triton_batching_check(const struct textproto_field *fields,
                                 struct triton_names *passed_over, opd_error *error)
{
    const struct textproto_field *batching = triton_message(fields, "dynamic_batching");
    int64_t levels = triton_integer(batching, "priority_levels");
    int64_t usual = triton_integer(batching, "default_priority_level");
    bool delays = only_delays(triton_message(batching, "default_queue_policy"));

    if (levels > 0 && (usual < 1 || usual > levels)) {
        return triton_mismatch(textproto_find(batching, "priority_levels"),
                               "given with a default_priority_level from 1 to that number", error);
    }
    FOR_EACH_FIELD (entry, batching, "priority_queue_policy") {
        const struct textproto_field *policy = triton_message(entry->fields, "value");
        int64_t level = triton_integer(entry->fields, "key");

        if (level < 1 || level > levels) {
            return triton_mismatch(entry, "given a key from 1 to priority_levels", error);
        }
        if (triton_integer(policy, "max_queue_size") > 0) {
            triton_names_add(passed_over, "dynamic_batching.priority_queue_policy.max_queue_size");
        }
        delays |= only_delays(policy);
    }
    if (delays) {
        triton_names_add(passed_over, "dynamic_batching.timeout_action");
    }
    return OPD_OK;
}

struct triton_wait triton_batching_wait(const struct textproto_field *fields, int64_t level,
                                        int64_t timeout_us)
{
    const struct textproto_field *batching = triton_message(fields, "dynamic_batching");
    const struct textproto_field *policy = triton_message(batching, "default_queue_policy");
    int64_t levels = triton_integer(batching, "priority_levels");
    int64_t usual =
        levels > 0 ? triton_integer(batching, "default_priority_level") : DEFAULT_PRIORITY_LEVEL;

    level = level == 0 || (levels > 0 && level > levels) ? usual : level;
    FOR_EACH_FIELD (entry, batching, "priority_queue_policy") {
        if (triton_integer(entry->fields, "key") == level) {
            policy = triton_message(entry->fields, "value");
        }
    }
    /* A request can only shorten the policy's time, and only if the policy lets it. */
    int64_t own_us = triton_integer(policy, "default_timeout_microseconds");
    bool overrides = own_us == 0 || (triton_flag(policy, "allow_timeout_override") &&
                                     timeout_us > 0 && timeout_us < own_us);

    return (struct triton_wait){usual - level, only_delays(policy) ? 0
                                               : overrides         ? timeout_us
                                                                   : own_us};
}
