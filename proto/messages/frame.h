/* A video decoder's raw frame: a plane of luma, and chroma at half its width and height. It has no
 * header, so a text such as "nv12,1920x1080,bt709" comes with it. */
#ifndef PROTO_MESSAGES_FRAME_H
#define PROTO_MESSAGES_FRAME_H

#include <opd/types.h>

enum {
    FRAME_MAX_TEXT = 127
};

/* Offsets and strides are in bytes. */
struct frame_layout {
    const char *text; /* that it was read from */
    int64_t width;
    int64_t height;
    int64_t stride;    /* of the luma, which comes first */
    int64_t chroma[2]; /* where the first U and the first V lie */
    int64_t chroma_stride;
    bool interleaved; /* U and V alternate in one plane */
    bool bt709;       /* or else BT.601 */
    bool full_range;  /* or else luma goes from 16 to 235 */
};

/* The layout keeps the pointer. NULL is refused like any other bad text. */
opd_status frame_layout_read(struct frame_layout *layout, const char *text, opd_error *error);

/* The padding after the last row may be missing. */
opd_status frame_check_bytes(const struct frame_layout *layout, size_t bytes, opd_error *error);

#endif
