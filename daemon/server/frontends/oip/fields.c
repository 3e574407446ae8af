#include "daemon/server/frontends/oip/fields.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "daemon/base/size.h"
#include "proto/messages/request.h"

#define BEARER "Bearer "

opd_status bearer_token_read(const char *header, char **token, opd_error *error)
{
    if (!header || strncasecmp(header, BEARER, strlen(BEARER)) != 0) {
        return OPD_OK;
    }
    const char *start = header + strlen(BEARER);
    start += strspn(start, " ");
    size_t size = strlen(start);
    while (size > 0 && (start[size - 1] == ' ' || start[size - 1] == '\t')) {
        size--;
    }
    if (size == 0 || size > REQUEST_MAX_TEXT) {
        return OPD_OK;
    }
    *token = strndup(start, size);
    return *token ? OPD_OK : OPD_FAIL(error, OPD_OVERLOADED, "out of memory");
}

opd_status version_read(struct byte_span text, int64_t *version, opd_error *error)
{
    size_t digits = strspn(text.data, "0123456789");

    *version = digits == text.size && digits <= 18 ? strtoll(text.data, NULL, 10) : 0;
    if (*version == 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                        "the version is \"%.*s\"; expected a positive integer",
                        (int)size_min(text.size, 100), text.data);
    }
    return OPD_OK;
}

opd_status version_read_optional(const char *text, int64_t *version, opd_error *error)
{
    *version = 0;
    return text[0] ? version_read((struct byte_span){text, strlen(text)}, version, error) : OPD_OK;
}

void pack_version(struct pack *pack, const char *key, int64_t version)
{
    char text[24];

    (void)snprintf(text, sizeof text, "%" PRId64, version);
    pack_string(pack, key, text);
}
