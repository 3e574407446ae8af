/* What the start of a JPEG or PNG file says, read in bounded time and without decoding a pixel. */
#ifndef PROTO_IMAGE_HEADER_H
#define PROTO_IMAGE_HEADER_H

#include <opd/types.h>

enum image_format {
    IMAGE_JPEG,
    IMAGE_PNG
};

struct image_header {
    enum image_format format;
    int64_t width; /* as stored, and at least 1 */
    int64_t height;
    int orientation; /* EXIF's, 1 to 8. From 5 on, a viewer shows the stored rows as columns. */
};

opd_status image_header_read(struct image_header *header, const uint8_t *file, size_t size,
                             opd_error *error);

#endif
