/* Image files as base64 in JSON. Any thread may call this. */
#ifndef SERVER_FRONTENDS_HTTP_JSON_FILES_H
#define SERVER_FRONTENDS_HTTP_JSON_FILES_H

#include "daemon/server/frontends/oip/image_files.h"

/* Finds exactly `count` files in an array from envelope_array(). */
opd_status files_find_json(struct byte_span array, struct image_file *files, size_t count,
                           opd_error *error);

#endif
