#include "daemon/server/frontends/common/listen_address.h"

#include <string.h>

#include "daemon/base/number.h"
#include "daemon/server/core/access.h"

unsigned listen_address_port(const struct listen_address *address)
{
    switch (address->any.sa_family) {
    case AF_INET:
        return ntohs(address->ip4.sin_port);
    case AF_INET6:
        return ntohs(address->ip6.sin6_port);
    default:
        return 0;
    }
}

opd_status listen_address_resolve(const struct config *config, const char *place,
                                  struct addrinfo **addresses, opd_error *error)
{
    const struct addrinfo hints = {.ai_flags = AI_PASSIVE | AI_NUMERICSERV,
                                   .ai_socktype = SOCK_STREAM};
    const char *colon = strrchr(place, ':');
    char host[NI_MAXHOST];
    size_t port;

    if (!colon || !number_count(colon + 1, 0, UINT16_MAX, &port)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "expected HOST:PORT, with a port from 0 to 65535");
    }
    int brackets = place[0] == '[' && colon[-1] == ']';
    (void)snprintf(host, sizeof host, "%.*s", (int)(colon - place) - 2 * brackets,
                   place + brackets);
    bool everywhere = host[0] == '\0' || strcmp(host, "*") == 0;
    int result = getaddrinfo(everywhere ? NULL : host, colon + 1, &hints, addresses);
    if (result != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s", gai_strerror(result));
    }
    for (const struct addrinfo *address = *addresses; address; address = address->ai_next) {
        opd_status status = access_check_address(config, address->ai_addr, error);

        if (status != OPD_OK) {
            freeaddrinfo(*addresses);
            return status;
        }
    }
    return OPD_OK;
}

opd_status listen_address_check_path(const char *path, opd_error *error)
{
    size_t most = sizeof((struct sockaddr_un *)NULL)->sun_path - 1;
    size_t size = strlen(path);

    if (size == 0 || size > most) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "a socket's path has 1 to %zu bytes, not %zu",
                        most, size);
    }
    return OPD_OK;
}

opd_status listen_address_check_place(const struct config *config, const char *place,
                                      opd_error *error)
{
    struct addrinfo *addresses;
    opd_status status = listen_address_resolve(config, place, &addresses, error);

    if (status == OPD_OK) {
        freeaddrinfo(addresses);
    }
    return status;
}

opd_status listen_address_check_url(const struct config *config, const char *url, opd_error *error)
{
    if (strncmp(url, IPC, strlen(IPC)) == 0) {
        return listen_address_check_path(url + strlen(IPC), error);
    }
    if (strncmp(url, TCP, strlen(TCP)) == 0) {
        return listen_address_check_place(config, url + strlen(TCP), error);
    }
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "expected " IPC "PATH or " TCP "HOST:PORT");
}
