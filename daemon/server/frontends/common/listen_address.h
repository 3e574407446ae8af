/* The addresses that the daemon may listen on. */
#ifndef SERVER_FRONTENDS_COMMON_LISTEN_ADDRESS_H
#define SERVER_FRONTENDS_COMMON_LISTEN_ADDRESS_H

#include <netdb.h>
#include <sys/un.h>

#include "daemon/server/config/config.h"

#define IPC "ipc://"
#define TCP "tcp://"

struct listen_address {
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
unsigned listen_address_port(const struct listen_address *address);

/* Looks up HOST:PORT, and refuses what the config does not protect. The caller frees the list. */
opd_status listen_address_resolve(const struct config *config, const char *place,
                                  struct addrinfo **addresses, opd_error *error);

/* All that can be said against an address without binding it. */
opd_status listen_address_check_path(const char *path, opd_error *error);
opd_status listen_address_check_place(const struct config *config, const char *place,
                                      opd_error *error);
opd_status listen_address_check_url(const struct config *config, const char *url, opd_error *error);

#endif
