#include "daemon/link/manifest.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <gnutls/crypto.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/base/size.h"

#define LARGEST_FILE ((uint64_t)1 << 48)

static opd_status file_failure(const char *verb, const char *name, opd_error *error)
{
    return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot %s %s: %s", verb, name, strerror(errno));
}

/* A name is plain, and follows the one before. */
static struct manifest_file *add_file(struct manifest *manifest, const char *name)
{
    struct manifest_file *file = &manifest->files[manifest->count];

    if (manifest->count == MANIFEST_MAX_FILES || !name || name[0] == '\0' || name[0] == '.' ||
        strlen(name) >= sizeof file->name || strchr(name, '/') ||
        (manifest->count > 0 && strcmp(file[-1].name, name) >= 0)) {
        return NULL;
    }
    *file = (struct manifest_file){.descriptor = -1};
    memcpy(file->name, name, strlen(name) + 1);
    manifest->count++;
    return file;
}

static bool open_file(struct manifest_file *file, const char *folder, int flags)
{
    char path[PATH_MAX];

    errno = ENAMETOOLONG;
    if (snprintf(path, sizeof path, "%s/%s", folder, file->name) < PATH_MAX) {
        file->descriptor = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    }
    return file->descriptor >= 0;
}

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

opd_status manifest_open(struct manifest *manifest, const char *folder, opd_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_visible, alphasort);
    opd_status status = count < 0 ? file_failure("read", folder, error) : OPD_OK;

    *manifest = (struct manifest){0};
    for (int i = 0; i < count; i++) {
        struct manifest_file *file = status ? NULL : add_file(manifest, entries[i]->d_name);
        struct stat facts;

        errno = EBADMSG;
        if (file && open_file(file, folder, O_RDONLY) && fstat(file->descriptor, &facts) == 0 &&
            S_ISREG(facts.st_mode)) {
            file->size = (uint64_t)facts.st_size;
            manifest->size += file->size;
        } else if (!status) {
            status = file_failure("read the files in", folder, error);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

bool manifest_is_digest(const char *text)
{
    return strspn(text, "0123456789abcdef") == MANIFEST_DIGEST_DIGITS &&
           !text[MANIFEST_DIGEST_DIGITS];
}

static bool unpack_file(struct manifest *manifest, const msgpack_object *entry, msgpack_zone *zone)
{
    bool pair = entry->type == MSGPACK_OBJECT_ARRAY && entry->via.array.size == 2;
    struct manifest_file *file =
        pair ? add_file(manifest, unpack_string(&entry->via.array.ptr[0], zone)) : NULL;
    int64_t size;

    if (!file || !unpack_int(&entry->via.array.ptr[1], &size) || (uint64_t)size > LARGEST_FILE) {
        return false;
    }
    file->size = (uint64_t)size;
    manifest->size += file->size;
    return true;
}

opd_status manifest_unpack(struct manifest *manifest, const struct link_message *offer,
                           opd_error *error)
{
    const char *digest = message_text(offer, "digest");
    const msgpack_object *files = message_field(offer, "files");
    bool valid =
        digest && manifest_is_digest(digest) && files && files->type == MSGPACK_OBJECT_ARRAY;

    *manifest = (struct manifest){0};
    for (uint32_t i = 0; valid && i < files->via.array.size; i++) {
        valid = unpack_file(manifest, &files->via.array.ptr[i], offer->unpacked.zone);
    }
    if (!valid) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the offer of a model is malformed");
    }
    memcpy(manifest->digest, digest, sizeof manifest->digest);
    return OPD_OK;
}

void manifest_fini(struct manifest *manifest)
{
    for (size_t i = 0; i < manifest->count; i++) {
        if (manifest->files[i].descriptor >= 0) {
            (void)close(manifest->files[i].descriptor);
        }
    }
    *manifest = (struct manifest){0};
}

void manifest_pack(const struct manifest *manifest, struct pack *pack)
{
    pack_string(pack, "digest", manifest->digest);
    pack_array(pack, "files");
    for (size_t i = 0; i < manifest->count; i++) {
        pack_array(pack, NULL);
        pack_string(pack, NULL, manifest->files[i].name);
        pack_int(pack, NULL, (int64_t)manifest->files[i].size);
        pack_end(pack);
    }
    pack_end(pack);
}

opd_status manifest_create(struct manifest *manifest, const char *folder, opd_error *error)
{
    for (size_t i = 0; i < manifest->count; i++) {
        if (!open_file(&manifest->files[i], folder, O_WRONLY | O_CREAT | O_EXCL)) {
            return file_failure("create a file in", folder, error);
        }
    }
    return OPD_OK;
}

opd_status manifest_transfer(const struct manifest *manifest, uint64_t offset, char *data,
                             size_t size, bool writing, opd_error *error)
{
    for (const struct manifest_file *file = manifest->files; size > 0;) {
        if (offset >= file->size) {
            offset -= file++->size;
            continue;
        }
        size_t bytes = size_min(size, file->size - offset);
        errno = ENODATA; /* for a file that has shrunk */
        ssize_t done =
            TEMP_FAILURE_RETRY(writing ? pwrite(file->descriptor, data, bytes, (off_t)offset)
                                       : pread(file->descriptor, data, bytes, (off_t)offset));
        if (done <= 0) {
            return file_failure(writing ? "write" : "read", file->name, error);
        }
        data += done;
        size -= (size_t)done;
        offset += (uint64_t)done;
    }
    return OPD_OK;
}

/* What is hashed is "NAME/SIZE\n" for each file, an empty line, and then the contents. */
static opd_status hash_into(const struct manifest *manifest, gnutls_hash_hd_t hash,
                            const atomic_bool *cancel, opd_error *error)
{
    char block[64 << 10];
    size_t size = 0;

    for (size_t i = 0; i < manifest->count; i++) {
        size += (size_t)snprintf(block + size, sizeof block - size, "%s/%" PRIu64 "\n",
                                 manifest->files[i].name, manifest->files[i].size);
    }
    block[size++] = '\n';
    for (uint64_t offset = 0; size > 0; offset += size) {
        if (*cancel || gnutls_hash(hash, block, size) < 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "hashing the model was cut short");
        }
        size = size_min(sizeof block, manifest->size - offset);
        if (manifest_transfer(manifest, offset, block, size, false, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

opd_status manifest_hash(struct manifest *manifest, const atomic_bool *cancel, opd_error *error)
{
    unsigned char digest[MANIFEST_DIGEST_DIGITS / 2];
    gnutls_hash_hd_t hash;

    if (gnutls_hash_init(&hash, GNUTLS_DIG_SHA256) < 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot compute SHA-256");
    }
    opd_status status = hash_into(manifest, hash, cancel, error);
    gnutls_hash_deinit(hash, digest);
    for (size_t i = 0; !status && i < sizeof digest; i++) {
        (void)snprintf(&manifest->digest[2 * i], 3, "%02x", digest[i]);
    }
    return status;
}
