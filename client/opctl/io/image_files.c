#include "client/opctl/photos.h"

#include "client/opctl/report.h"
#include "client/opctl/scratch.h"

#include <errno.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum {
    FIRST_CAPACITY = 256 << 10,
};

static void add(struct words *paths, const char *path)
{
    size_t count = paths->count;

    /* The array is full whenever its count is a power of two. */
    if ((count & (count - 1)) == 0) {
        const char **items = scratch_array(2 * count + 1, sizeof *items);

        paths->items = count ? memcpy(items, paths->items, count * sizeof *items) : items;
    }
    paths->items[paths->count++] = scratch_text("%s", path);
}

static bool is_named_as_photo(const char *name)
{
    static const char *const endings[] = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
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
static void add_folder(struct photos *photos, const char *folder)
{
    char *roots[] = {scratch_text("%s", folder), NULL};
    FTS *walk = must_have(fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, by_name));

    for (FTSENT *entry; (entry = fts_read(walk));) {
        int kind = entry->fts_info;
        bool is_file = kind == FTS_F || kind == FTS_NS || kind == FTS_SLNONE;

        if (entry->fts_level > 0 && entry->fts_name[0] == '.') {
            (void)fts_set(walk, entry, FTS_SKIP);
        } else if (kind == FTS_DNR || kind == FTS_ERR ||
                   (is_file && is_named_as_photo(entry->fts_name))) {
            add(&photos->paths, entry->fts_path);
        } else {
            photos->passed_over += is_file;
        }
    }
    if (errno != 0) {
        fail(OPD_UNAVAILABLE, "cannot read %s: %s", folder, strerror(errno));
    }
    (void)fts_close(walk);
}

struct photos photos_find(const struct words *arguments)
{
    struct photos photos = {0};

    for (size_t i = 0; i < arguments->count; i++) {
        const char *path = arguments->items[i];
        struct stat status;

        if (strcmp(path, "-") != 0 && stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
            add_folder(&photos, path);
        } else {
            add(&photos.paths, path);
        }
    }
    return photos;
}

static opd_status cannot_read(opd_error *error)
{
    opd_status status = errno == ENOENT ? OPD_NOT_FOUND : OPD_INVALID_ARGUMENT;

    return OPD_FAIL(error, status, "cannot read it: %s", strerror(errno));
}

static opd_status read_all(FILE *file, size_t most_bytes, char **bytes, size_t *size,
                           opd_error *error)
{
    for (size_t capacity = FIRST_CAPACITY; !feof(file); capacity *= 2) {
        *bytes = must_have(realloc(*bytes, capacity));
        *size += fread(*bytes + *size, 1, capacity - *size, file);
        if (ferror(file)) {
            return cannot_read(error);
        }
        if (*size > most_bytes) {
            return OPD_FAIL(error, OPD_TOO_LARGE,
                            "it passes the daemon's limit of %zu bytes (--max-message-bytes)",
                            most_bytes);
        }
    }
    return OPD_OK;
}

opd_status photo_read(const char *path, size_t most_bytes, char **bytes, size_t *size,
                      opd_error *error)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");

    *bytes = NULL;
    *size = 0;
    if (!file) {
        return cannot_read(error);
    }
    opd_status status = read_all(file, most_bytes, bytes, size, error);
    if (file != stdin) {
        (void)fclose(file);
    }
    return status;
}
