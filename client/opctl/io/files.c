#include "client/opctl/files.h"

#include "client/opctl/npy.h"
#include "client/opctl/report.h"
#include "client/opctl/scratch.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

enum {
    TOKEN_FILE_SIZE = 1 << 20, /* the most that is read */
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

/* No message shows the line, which may be most of a secret. */
const char *file_load_token(const char *path)
{
    static const char blanks[] = " \t\r\n";
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char *text = scratch_array(TOKEN_FILE_SIZE + 1, 1);
    FILE *file = file_open(path, "rb");
    const char *end = text + fread(text, 1, TOKEN_FILE_SIZE, file);

    file_close(file, path);
    text += strncmp(text, byte_order_mark, strlen(byte_order_mark)) ? 0 : strlen(byte_order_mark);
    for (text += strspn(text, blanks); *text == '#'; text += strspn(text, blanks)) {
        text += strcspn(text, "\n");
    }
    size_t size = 0;
    while (isgraph((unsigned char)text[size])) {
        size++;
    }
    const char *after = text + size + strspn(text + size, " \t\r");
    if (size == 0 || (after != end && *after != '\n')) {
        fail(OPD_INVALID_ARGUMENT, "%s holds no token; expected one word of ASCII on a line", path);
    }
    text[size] = '\0';
    return text;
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
    scratch_adopt(tensor.data);
    return tensor;
}

void file_save_tensor(const char *path, const opd_tensor *tensor)
{
    FILE *file = file_open(path, "wb");
    opd_error error;

    fail_unless_ok(npy_write(file, tensor, &error), &error, path);
    file_close(file, path);
}
