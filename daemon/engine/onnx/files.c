#include "daemon/engine/onnx/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/memory.h"
#include "daemon/base/size.h"
#include "proto/util/file.h"
#include "proto/util/folder.h"

#define MODEL_NAME "model.onnx"
#define EXTERNAL_NAME "external"

enum {
    BLOCK = 4096, /* a file system can share blocks only between aligned ranges */
    LARGEST_COPY = 1 << 30,
};

struct record {
    uint64_t location_bytes;
    uint64_t offset;
    uint64_t size;
};

struct inode {
    uint64_t device;
    uint64_t number;
};

static opd_status snapshot_failure(const struct files *files, const char *verb, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot %s the model's private copy %s: %s", verb,
                    files->source->snapshot ? files->source->snapshot : "in a temporary file",
                    strerror(errno));
}

static struct store *open_part(const char *folder, const char *name, int flags)
{
    char path[PATH_MAX];

    errno = ENAMETOOLONG;
    int fd = snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX
                 ? open(path, flags | O_CLOEXEC, 0600)
                 : -1;

    return fd < 0 ? NULL : store_new(fd);
}

static bool open_parts(struct files *files, const char *folder, int flags)
{
    files->model = open_part(folder, MODEL_NAME, flags);
    files->external = files->model ? open_part(folder, EXTERNAL_NAME, flags) : NULL;
    return files->external != NULL;
}

opd_status file_open(const char *path, struct store **store, opd_error *error)
{
    struct stat facts;

    if (stat(path, &facts) == 0 && !S_ISREG(facts.st_mode)) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "it is not a regular file");
    }
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) {
        opd_status status = file_status(errno);

        return OPD_FAIL(error, status, "cannot open it: %s", strerror(errno));
    }
    *store = store_new(fd);
    return *store ? OPD_OK : FAIL_NO_MEMORY(error);
}

static ssize_t copy_some(int from, off_t from_offset, int to, off_t to_offset, size_t bytes)
{
    ssize_t done = copy_file_range(from, &from_offset, to, &to_offset, bytes, 0);

    /* Many pairs of file systems refuse that call. */
    if (done <= 0 && lseek(to, to_offset, SEEK_SET) >= 0) {
        done = sendfile(to, from, &from_offset, bytes);
    }
    return done;
}

/* Copies a whole file to `offset`, which is not before the end of `to`. */
static opd_status append_file(const struct files *files, const struct store *from, struct store *to,
                              uint64_t offset, opd_error *error)
{
    struct stat before;
    struct stat after;
    uint64_t copied = 0;

    if (fstat(from->fd, &before) != 0) {
        return snapshot_failure(files, "write", error);
    }
    while (copied < from->size) {
        ssize_t done =
            TEMP_FAILURE_RETRY(copy_some(from->fd, (off_t)copied, to->fd, (off_t)(offset + copied),
                                         size_min(from->size - copied, LARGEST_COPY)));
        if (done < 0) {
            return snapshot_failure(files, "write", error);
        }
        if (done == 0) {
            break;
        }
        copied += (uint64_t)done;
    }
    if (copied < from->size || fstat(from->fd, &after) != 0 || (uint64_t)after.st_size != copied ||
        memcmp(&before.st_mtim, &after.st_mtim, sizeof after.st_mtim) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "the file changed while it was being read");
    }
    to->size = offset + copied;
    return OPD_OK;
}

static bool remember(struct files *files, struct map *map, const void *key, size_t size,
                     struct extent *extent)
{
    const void *copy = pool_copy(&files->pool, key, size, 1);

    return copy && map_put(map, copy, size, extent);
}

static opd_status read_records(struct files *files, opd_error *error)
{
    const struct store *store = files->external;

    for (uint64_t position = 0; position < store->size;) {
        struct {
            struct record record;
            char location[PATH_MAX];
        } entry;
        const struct record *record = &entry.record;
        ssize_t got = pread(store->fd, &entry, sizeof entry, (off_t)position);

        if (got < (ssize_t)sizeof *record || record->location_bytes > got - sizeof *record ||
            record->offset > store->size || record->size > store->size - record->offset) {
            errno = got < 0 ? errno : EBADMSG;
            return snapshot_failure(files, "read", error);
        }
        struct extent found = {files->external, record->offset, record->size};
        struct extent *extent = pool_copy(&files->pool, &found, 1, sizeof found);
        if (!extent ||
            !remember(files, &files->by_location, entry.location, record->location_bytes, extent)) {
            return FAIL_NO_MEMORY(error);
        }
        position = size_max(position + sizeof *record + record->location_bytes,
                            record->offset + record->size);
    }
    return OPD_OK;
}

static opd_status start_snapshot(struct files *files, const struct store *original,
                                 opd_error *error)
{
    errno = ENAMETOOLONG;
    if (snprintf(files->draft, PATH_MAX, "%s.XXXXXX", files->source->snapshot) >= PATH_MAX ||
        !mkdtemp(files->draft)) {
        files->draft[0] = '\0';
        return snapshot_failure(files, "create", error);
    }
    if (!open_parts(files, files->draft, O_RDWR | O_CREAT | O_EXCL)) {
        return snapshot_failure(files, "create", error);
    }
    return append_file(files, original, files->model, 0, error);
}

opd_status files_open(struct files *files, const struct onnx_source *source, opd_error *error)
{
    *files = (struct files){.source = source};
    if (source->snapshot && access(source->snapshot, F_OK) == 0) {
        return open_parts(files, source->snapshot, O_RDONLY)
                   ? read_records(files, error)
                   : snapshot_failure(files, "open", error);
    }
    opd_status status = file_open(source->path, &files->model, error);
    if (!status && files->model->size > INT32_MAX) {
        return OPD_FAIL(error, OPD_TOO_LARGE,
                        "the file passes ONNX's limit of 2 GiB; save it with external data");
    }
    if (status || !source->snapshot) {
        return status;
    }
    struct store *original = files->model;
    files->model = NULL;
    status = start_snapshot(files, original, error);
    store_release(original);
    return status;
}

/* Keeps a file open, or copies it to the end of a store, `gap` bytes on at least. */
static opd_status keep_file(struct files *files, struct store *file, size_t gap,
                            struct extent *extent, opd_error *error)
{
    if (!files->external && files->loose_count < COUNT_OF(files->loose)) {
        file->references++;
        files->loose[files->loose_count++] = file;
        *extent = (struct extent){file, 0, file->size};
        return OPD_OK;
    }
    if (!files->external && !files->overflow) {
        const char *folder = getenv("TMPDIR");

        files->overflow = open_part(folder ? folder : P_tmpdir, ".", O_RDWR | O_TMPFILE);
        if (!files->overflow) {
            return snapshot_failure(files, "create", error);
        }
    }
    struct store *to = files->external ? files->external : files->overflow;
    size_t offset = size_align(to->size + gap, file->size >= BLOCK ? BLOCK : 1);
    *extent = (struct extent){to, offset, file->size};
    return append_file(files, file, to, offset, error);
}

static opd_status write_record(struct files *files, uint64_t position, const char *location,
                               const struct extent *extent, opd_error *error)
{
    struct store *store = files->external;
    struct record record = {strlen(location), extent->offset, extent->size};
    off_t text = (off_t)(position + sizeof record);

    errno = ENOSPC; /* for a short write */
    if (pwrite(store->fd, &record, sizeof record, (off_t)position) != sizeof record ||
        pwrite(store->fd, location, record.location_bytes, text) !=
            (ssize_t)record.location_bytes) {
        return snapshot_failure(files, "write", error);
    }
    store->size = size_max(store->size, text + record.location_bytes);
    return OPD_OK;
}

static opd_status add_file(struct files *files, const char *location, struct store *file,
                           opd_error *error)
{
    uint64_t position = files->external ? files->external->size : 0;
    struct stat facts;

    if (fstat(file->fd, &facts) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot read it: %s", strerror(errno));
    }
    /* One file may go by many names, and is copied once. */
    struct inode inode = {facts.st_dev, facts.st_ino};
    struct extent *extent = map_find(&files->by_inode, &inode, sizeof inode);
    if (!extent) {
        extent = pool_allocate(&files->pool, 1, sizeof *extent);
        if (!extent || !remember(files, &files->by_inode, &inode, sizeof inode, extent)) {
            return FAIL_NO_MEMORY(error);
        }
        if (keep_file(files, file, sizeof(struct record) + strlen(location), extent, error)) {
            return error->status;
        }
    }
    if (!remember(files, &files->by_location, location, strlen(location), extent)) {
        return FAIL_NO_MEMORY(error);
    }
    return files->external ? write_record(files, position, location, extent, error) : OPD_OK;
}

opd_status files_find(struct files *files, const char *location, const struct extent **extent,
                      opd_error *error)
{
    *extent = map_find(&files->by_location, location, strlen(location));
    if (*extent) {
        return OPD_OK;
    }
    if (files->external && !files->draft[0]) {
        errno = ENOENT;
        return snapshot_failure(files, "find it in", error);
    }
    struct store *file = NULL;
    opd_status status = external_open(files->source, location, &file, error);
    if (!status) {
        status = add_file(files, location, file, error);
    }
    store_release(file);
    *extent = map_find(&files->by_location, location, strlen(location));
    return status;
}

opd_status files_commit(struct files *files, bool *existed, opd_error *error)
{
    *existed = false;
    if (files->draft[0] && rename(files->draft, files->source->snapshot) != 0) {
        *existed = errno == ENOTEMPTY || errno == EEXIST;
        return snapshot_failure(files, "create", error);
    }
    files->draft[0] = '\0';
    return OPD_OK;
}

void files_fini(struct files *files)
{
    if (files->draft[0]) {
        tree_remove(files->draft);
    }
    for (size_t i = 0; i < files->loose_count; i++) {
        store_release(files->loose[i]);
    }
    store_release(files->model);
    store_release(files->external);
    store_release(files->overflow);
    map_fini(&files->by_location);
    map_fini(&files->by_inode);
    pool_fini(&files->pool);
}
