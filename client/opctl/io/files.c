#include "client/opctl/io/files.h"

#include "client/opctl/io/npy.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "proto/util/file.h"
#include "proto/util/textfile.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

enum {
    MOST_TEXT_BYTES = 256 << 20,
};

FILE *file_open(const char *path, const char *mode)
{
    FILE *file = fopen(path, mode);

    if (!file) {
        int cause = errno;

        fail(cause == ENOENT ? OPD_NOT_FOUND : OPD_INVALID_ARGUMENT, "cannot %s %s: %s",
             mode[0] == 'r' ? "read" : "write", path, strerror(cause));
    }
    return file;
}

void file_close(FILE *file, const char *path)
{
    bool failed = ferror(file);

    if (fclose(file) != 0 || failed) {
        fail(OPD_UNAVAILABLE, "%s: %s", path, strerror(errno));
    }
}

char *file_load_text(const char *path)
{
    FILE *file = file_open(path, "rb");
    char *text;
    size_t size;
    opd_error error;

    fail_unless_ok(file_read_all(fileno(file), MOST_TEXT_BYTES, &text, &size, &error), &error,
                   path);
    file_close(file, path);
    fail_unless_ok(textfile_decode(path, &text, size, &error), &error, NULL);
    return arena_adopt(text);
}

/* No message shows the line, which may be most of a secret. */
const char *file_load_token(const char *path)
{
    char *rest = file_load_text(path);
    const char *line;
    size_t size = 0;

    while ((line = textfile_line(&rest)) && strchr(" #", line[0])) {
    }
    while (line && isgraph((unsigned char)line[size])) {
        size++;
    }
    if (!line || line[size]) {
        fail(OPD_INVALID_ARGUMENT, "%s holds no token; expected one word of ASCII on a line", path);
    }
    return line;
}

opd_tensor file_load_tensor(const char *path)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : file_open(path, "rb");
    opd_tensor tensor;
    opd_error error;

    fail_unless_ok(npy_read(file, &tensor, &error), &error, path);
    if (file != stdin) {
        file_close(file, path);
    }
    arena_adopt(tensor.data);
    return tensor;
}

void file_save_tensor(const char *path, const opd_tensor *tensor)
{
    FILE *file = file_open(path, "wb");
    opd_error error;

    fail_unless_ok(npy_write(file, tensor, &error), &error, path);
    file_close(file, path);
}
