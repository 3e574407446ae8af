/* The forms of DeepStack's API. Any thread may call these.
 *
 * libmicrohttpd's reader of forms misses names without quotes, which .NET writes. */
#ifndef SERVER_FRONTENDS_HTTP_FORM_H
#define SERVER_FRONTENDS_HTTP_FORM_H

#include "daemon/server/frontends/oip/span.h"
#include "proto/messages/request.h"

enum {
    FORM_MAX_TEXT = REQUEST_MAX_TEXT,
};

struct detection_form {
    struct byte_span image; /* in the body */
    double min_confidence;  /* SETTING_UNSET if it is absent */
};

/* In all of these `type` is the header Content-Type, or NULL. */

bool form_is_multipart(const char *type);

opd_status form_read(const char *type, struct byte_span body, struct detection_form *form,
                     opd_error *error);

/* Copies api_key, and overwrites it in the body, since workers can read that. One that cannot be a
 * token comes out empty. The body may be URL-encoded, or only the start of a multipart one. */
bool form_take_key(const char *type, char *body, size_t size, char key[static FORM_MAX_TEXT + 1]);

#endif
