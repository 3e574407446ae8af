#include "daemon/server/frontends/oip/image_files.h"

#include <string.h>

enum {
    LENGTH_PREFIX = 4,
};

opd_status files_wrong_count(size_t count, opd_error *error)
{
    return OPD_FAIL(error, OPD_INVALID_ARGUMENT,
                    "the data is not the shape's %zu BYTES element%s, each a picture's file", count,
                    count == 1 ? "" : "s");
}

opd_status files_find_binary(struct byte_span data, struct image_file *files, size_t count,
                             opd_error *error)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t size;

        if (data.size < LENGTH_PREFIX) {
            return files_wrong_count(count, error);
        }
        memcpy(&size, data.data, LENGTH_PREFIX);
        if (size > data.size - LENGTH_PREFIX) {
            return files_wrong_count(count, error);
        }
        files[i] = (struct image_file){{data.data + LENGTH_PREFIX, size}, size, NULL};
        data =
            (struct byte_span){data.data + LENGTH_PREFIX + size, data.size - LENGTH_PREFIX - size};
    }
    return data.size == 0 ? OPD_OK : files_wrong_count(count, error);
}

void file_read(const struct image_file *file, char *to)
{
    if (file->decode) {
        (void)file->decode(file->source, to);
    } else if (to != file->source.data && file->size > 0) {
        memmove(to, file->source.data, file->size);
    }
}
