#include "client/opctl/io/files.h"

#include "client/opctl/io/npy.h"
#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "proto/messages/image_header.h"
#include "proto/util/file.h"
#include "proto/util/textfile.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

enum {
    MOST_TEXT_BYTES = 256 << 20,
    MOST_IMAGE_BYTES = 1 << 30,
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

/* By the first byte, which even a pipe's stream can take back. That of a .npy file is 0x93. */
static bool starts_as_image(FILE *file)
{
    int first = getc(file);

    (void)ungetc(first, file);
    return first == 0xff || first == 0x89 || first == 'R';
}

static opd_status read_image(FILE *file, struct opctl_input *input, opd_error *error)
{
    struct image_header header;
    size_t inflated = 0;
    char block[BUFSIZ];
    char *bytes = NULL;
    FILE *copy = must_have(open_memstream(&bytes, &input->image_size));

    for (size_t total = 0, got; (got = fread(block, 1, sizeof block, file)) > 0; total += got) {
        if (total > MOST_IMAGE_BYTES || fwrite(block, 1, got, copy) != got) {
            fail(OPD_TOO_LARGE, "an image passes the limit of %d bytes", MOST_IMAGE_BYTES);
        }
    }
    if (fclose(copy) != 0) {
        fail_out_of_memory();
    }
    input->image = arena_adopt(bytes);
    if (ferror(file)) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "%s", strerror(errno));
    }
    if (image_header_read(&header, (uint8_t *)bytes, input->image_size, &inflated, error)) {
        return error->status;
    }
    bool turned = header.orientation >= 5;
    int64_t shape[] = {1, 3, turned ? header.width : header.height,
                       turned ? header.height : header.width};
    return opd_tensor_init(&input->tensor, NULL, OPD_UINT8, 4, shape, OPD_CHANNELS_LAST, error);
}

void file_load_input(const char *path, bool may_be_image, struct opctl_input *input)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : file_open(path, "rb");
    opd_error error;

    if (may_be_image && starts_as_image(file)) {
        fail_unless_ok(read_image(file, input, &error), &error, path);
    } else {
        fail_unless_ok(npy_read(file, &input->tensor, &error), &error, path);
        arena_adopt(input->tensor.data);
    }
    if (file != stdin) {
        file_close(file, path);
    }
    input->from_file = true;
}

opd_tensor file_load_tensor(const char *path)
{
    struct opctl_input input = {0};

    file_load_input(path, false, &input);
    return input.tensor;
}

void file_save_tensor(const char *path, const opd_tensor *tensor)
{
    FILE *file = file_open(path, "wb");
    opd_error error;

    fail_unless_ok(npy_write(file, tensor, &error), &error, path);
    file_close(file, path);
}
