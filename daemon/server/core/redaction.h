/* Takes the server's paths out of what clients read who are no admins. The log keeps them.
 *
 * A file in one of the daemon's folders is named from that folder on, and any other by its last
 * part. Other text in quotes is left alone: it names a node or a tensor, and those have slashes. */
#ifndef SERVER_CORE_REDACTION_H
#define SERVER_CORE_REDACTION_H

#include "daemon/server/config/config.h"
#include "daemon/server/core/state_folder.h"
#include "proto/msgpack/pack.h"

/* It borrows from the config and the state. Zeroed, it knows no folder. */
struct redaction {
    const char *folders[CONFIG_MAX_REPEATS + 5]; /* some are NULL */
    size_t count;
    char real_models[PATH_MAX];
};

void redaction_init(struct redaction *redaction, const struct config *config,
                    const struct state_folder *state);

/* In place, since the text can only shrink. */
void redact_text(const struct redaction *redaction, char *text);

/* Writes a copy of a whole reply into the pack, with the texts of its errors and its paths
 * redacted. The pack fails if the reply is malformed. */
void redact_reply(const struct redaction *redaction, const char *reply, size_t size,
                  struct pack *pack);

#endif
