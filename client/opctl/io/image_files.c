#include "client/opctl/io/image_files.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"
#include "proto/util/file.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static void add(struct words *paths, const char *path)
{
    size_t count = paths->count;

    /* The array is full whenever its count is a power of two. */
    if ((count & (count - 1)) == 0) {
        const char **items = arena_array(2 * count + 1, sizeof *items);

        paths->items = count ? memcpy(items, paths->items, count * sizeof *items) : items;
    }
    paths->items[paths->count++] = arena_text("%s", path);
}

static bool has_image_extension(const char *name)
{
    static const char *const endings[] = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"};
    const char *dot = strrchr(name, '.');

    for (size_t i = 0; dot && i < COUNT_OF(endings); i++) {
        if (strcasecmp(dot, endings[i]) == 0) {
            return true;
        }
    }
    return false;
}

static int by_name(const FTSENT **a, const FTSENT **b)
{
    return strverscmp((*a)->fts_name, (*b)->fts_name);
}

/* What cannot be read is listed too, so that reading it reports the cause in its place. */
static void add_folder(struct image_files *images, const char *folder)
{
    char *roots[] = {arena_text("%s", folder), NULL};
    FTS *walk = must_have(fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, by_name));

    for (FTSENT *entry; (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        bool is_file = kind == FTS_F || kind == FTS_NS || kind == FTS_SLNONE;

        if (entry->fts_level > 0 && entry->fts_name[0] == '.') {
            (void)fts_set(walk, entry, FTS_SKIP);
        } else if (kind == FTS_DNR || kind == FTS_ERR ||
                   (is_file && has_image_extension(entry->fts_name))) {
            add(&images->paths, entry->fts_path);
        } else {
            images->passed_over += is_file;
        }
    }
    if (errno != 0) {
        fail(OPD_UNAVAILABLE, "cannot read %s: %s", folder, strerror(errno));
    }
    (void)fts_close(walk);
}

struct image_files image_files_find(const struct words *arguments)
{
    struct image_files images = {0};

    for (size_t i = 0; i < arguments->count; i++) {
        const char *path = arguments->items[i];
        struct stat status;

        if (strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
            add_folder(&images, path);
        } else {
            add(&images.paths, path);
        }
    }
    return images;
}

opd_status image_file_read(const char *path, size_t most_bytes, char **bytes, size_t *size,
                           opd_error *error)
{
    int file = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);

    if (file < 0) {
        opd_status status = errno == ENOENT ? OPD_NOT_FOUND : OPD_INVALID_ARGUMENT;
        return OPD_FAIL(error, status, "cannot read it: %s", strerror(errno));
    }
    opd_status status = file_read_all(file, most_bytes, bytes, size, error);
    (void)close(file);
    if (status == OPD_TOO_LARGE) {
        opd_error_set(error, status,
                      "it passes the daemon's limit of %zu bytes (--max-message-bytes)",
                      most_bytes);
    } else if (status) {
        status = error->status = OPD_INVALID_ARGUMENT;
    }
    return status;
}
