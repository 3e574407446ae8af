#include "daemon/server/frontends/http/origin_check.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <string.h>
#include <strings.h>

#include "daemon/server/core/access.h"

/* Empty if the text was none. */
struct name {
    char text[NI_MAXHOST];
};

/* Of HOST, HOST:PORT or [ADDRESS]:PORT, without the brackets or a final dot. */
static struct name name_of(const char *authority)
{
    bool bracket = authority[0] == '[';
    const char *start = authority + bracket;
    size_t size = strcspn(start, bracket ? "]" : ":");
    const char *rest = start + size + (start[size] == ']');
    struct name name = {""};

    rest += rest[0] == ':' ? 1 + strspn(rest + 1, "0123456789") : 0;
    if (rest[strspn(rest, " \t")] == '\0' && size < sizeof name.text) {
        memcpy(name.text, start, size - (size > 0 && start[size - 1] == '.'));
    }
    return name;
}

static bool is_same(const struct name *name, const char *authority)
{
    return name->text[0] && authority && strcasecmp(name->text, name_of(authority).text) == 0;
}

static bool is_loopback(const struct name *name)
{
    struct sockaddr_in ip4 = {.sin_family = AF_INET};
    struct sockaddr_in6 ip6 = {.sin6_family = AF_INET6};
    const char *last_label = strrchr(name->text, '.');

    if (inet_pton(AF_INET, name->text, &ip4.sin_addr) == 1) {
        return access_is_local((struct sockaddr *)&ip4);
    }
    if (inet_pton(AF_INET6, name->text, &ip6.sin6_addr) == 1) {
        return access_is_local((struct sockaddr *)&ip6);
    }
    return strcasecmp(last_label ? last_label + 1 : name->text, "localhost") == 0;
}

static bool is_ours(const struct config *config, bool on_loopback, const struct name *name)
{
    for (size_t i = 0; i < config->allowed_hosts.count; i++) {
        if (is_same(name, config->allowed_hosts.items[i])) {
            return true;
        }
    }
    return is_same(name, config->http) || (on_loopback && is_loopback(name));
}

opd_status origin_check(const struct config *config, bool on_loopback, const char *host,
                        const char *origin, opd_error *error)
{
    struct name name = name_of(host ? host : "");

    if (on_loopback && host && host[0] && !is_ours(config, true, &name)) {
        return OPD_FAIL(error, OPD_PERMISSION_DENIED,
                        "the host \"%.200s\" is not this daemon's; if a proxy has that name, give "
                        "it to --allow-host",
                        host);
    }
    if (!origin) {
        return OPD_OK;
    }
    const char *scheme_end = strstr(origin, "://");
    name = name_of(scheme_end ? scheme_end + strlen("://") : "");
    if (is_same(&name, host) || is_ours(config, on_loopback, &name)) {
        return OPD_OK;
    }
    return OPD_FAIL(
        error, OPD_PERMISSION_DENIED,
        "pages from \"%.200s\" may not use this daemon, unless --allow-host names their "
        "host",
        origin);
}
