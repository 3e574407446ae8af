#include "daemon/base/number.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/base/size.h"

const char *number_digits(const char *text, size_t *value)
{
    char *end;

    errno = 0;
    *value = strtoull(text, &end, 10);
    return isdigit((unsigned char)text[0]) && errno == 0 ? end : NULL;
}

bool number_count(const char *text, size_t least, size_t most, size_t *value)
{
    const char *end = number_digits(text, value);

    return end && !*end && *value >= least && *value <= most;
}

bool number_bytes(const char *text, size_t least, size_t most, size_t *value)
{
    static const char suffixes[] = "KMG";
    const char *end = number_digits(text, value);

    if (end && *end) {
        end += *end == ' ';
        const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
        if (!suffix || end[1]) {
            return false;
        }
        *value = size_multiply(*value, (size_t)1024 << 10 * (suffix - suffixes));
    }
    return end && *value >= least && *value <= most;
}
