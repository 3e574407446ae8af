/* The fields of Triton's ModelConfig, and what opd does with each. One table checks a file, names
 * what is passed over, and reports the file back. */
#ifndef SERVER_CONFIG_TRITON_SCHEMA_H
#define SERVER_CONFIG_TRITON_SCHEMA_H

#include "daemon/server/config/textproto.h"
#include "proto/msgpack/pack.h"

/* Names of fields, each once, with commas between them. */
struct triton_names {
    char text[512];
};

void triton_names_add(struct triton_names *names, const char *name);

/* Checks a whole file's names and types, and refuses what would change the answers. Adds to
 * `passed_over` what only tunes Triton. A fault's message starts with "LINE: ". */
opd_status triton_schema_check(const struct textproto_field *fields,
                               struct triton_names *passed_over, opd_error *error);

/* Starts the error's message with the field's line, and says what it must be. */
opd_status triton_mismatch(const struct textproto_field *field, const char *expected,
                           opd_error *error);

/* These read a checked message's field, which has its default if it is absent. */
int64_t triton_integer(const struct textproto_field *fields, const char *name);
bool triton_flag(const struct textproto_field *fields, const char *name);
const char *triton_text(const struct textproto_field *fields, const char *name);
const struct textproto_field *triton_message(const struct textproto_field *fields,
                                             const char *name);

/* Adds a field of a checked file to the open map, as protobuf's JSON has it. */
void triton_schema_pack(const struct textproto_field *fields, const char *name, struct pack *pack);

#endif
