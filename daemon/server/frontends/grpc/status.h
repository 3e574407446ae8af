/* gRPC's statuses and time limits, as its headers have them. */
#ifndef SERVER_FRONTENDS_GRPC_STATUS_H
#define SERVER_FRONTENDS_GRPC_STATUS_H

#include <opd/types.h>

enum grpc_code {
    CODE_OK = 0,
    CODE_CANCELLED = 1,
    CODE_INVALID_ARGUMENT = 3,
    CODE_DEADLINE_EXCEEDED = 4,
    CODE_NOT_FOUND = 5,
    CODE_PERMISSION_DENIED = 7,
    CODE_RESOURCE_EXHAUSTED = 8,
    CODE_UNIMPLEMENTED = 12,
    CODE_INTERNAL = 13,
    CODE_UNAVAILABLE = 14,
    CODE_UNAUTHENTICATED = 16,
};

enum grpc_code status_code(opd_status status);

/* An error's text as grpc-message has it, on the heap. NULL if out of memory. */
char *status_message(const char *text);

/* Reads grpc-timeout. */
opd_status timeout_read(const char *text, int64_t *timeout_ns, opd_error *error);

#endif
