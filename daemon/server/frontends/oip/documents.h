/* What the daemon says of itself and its models. Each answer is a msgpack document with the keys
 * of the protocol's JSON, which are also the field names of its protobuf schema. So HTTP and gRPC
 * report a new key alike, once frontends/grpc/schema.proto has a field for it. */
#ifndef SERVER_FRONTENDS_OIP_DOCUMENTS_H
#define SERVER_FRONTENDS_OIP_DOCUMENTS_H

#include "daemon/server/api/api_state.h"

#define ONLY_FROM_FOLDER "opd takes a model's files and settings from its models folder only"

struct document_query {
    const struct api *api;
    const struct rpc_caller *caller;
    const char *token; /* may be NULL */
    const char *model; /* may be NULL for the statistics, which then cover all */
    int64_t version;   /* 0 if it names none */
    bool only_ready;   /* for the index */
};

/* Adds the document's keys to the open map. */
typedef opd_status document_writer(const struct document_query *query, struct pack *pack,
                                   opd_error *error);

document_writer document_server, document_metadata; /* metadata.c */
document_writer document_config;                    /* model_config.c */
document_writer document_statistics;                /* statistics.c */

/* repository.c: adds the index's entries to the open array. */
void document_index(const struct document_query *query, struct pack *pack);

/* Fails for a parameter of a load that would bring files or settings. */
opd_status repository_check_parameter(const char *key, opd_error *error);

/* What the protocol calls the model's platform. */
const char *document_platform(const struct served_model *model);

/* The port as a client may use it. The protocol cannot say that a rank is free: that is [-1]. */
struct port document_port(const struct served_model *model, bool input, size_t index);

#endif
