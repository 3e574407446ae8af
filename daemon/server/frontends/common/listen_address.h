/* The addresses that the daemon may listen on. */
#ifndef SERVER_CLIENTS_ENDPOINT_H
#define SERVER_CLIENTS_ENDPOINT_H

#include <netdb.h>
#include <sys/un.h>

#include "daemon/server/config/config.h"

#define IPC "ipc://"
#define TCP "tcp://"

struct endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in ip4;
        struct sockaddr_in6 ip6;
        struct sockaddr_un local;
        struct sockaddr_storage storage;
    };
    socklen_t size;
};

/* 0 unless it is TCP. */
unsigned endpoint_port(const struct endpoint *endpoint);

/* Looks up HOST:PORT, and refuses what the config does not protect. The caller frees the list. */
opd_status endpoint_resolve(const struct config *config, const char *place,
                            struct addrinfo **addresses, opd_error *error);

/* All that can be said against an address without binding it. */
opd_status endpoint_check_path(const char *path, opd_error *error);
opd_status endpoint_check_place(const struct config *config, const char *place, opd_error *error);
opd_status endpoint_check_url(const struct config *config, const char *url, opd_error *error);

#endif
