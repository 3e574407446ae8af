/* Bytes that lie in memory of another owner. */
#ifndef SERVER_FRONTENDS_OIP_SPAN_H
#define SERVER_FRONTENDS_OIP_SPAN_H

#include <stddef.h>

struct byte_span {
    const char *data;
    size_t size;
};

#endif
