#include "daemon/remote/parcel.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <mbedtls/md.h>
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
static struct parcel_file *add_file(struct parcel *parcel, const char *name)
{
    struct parcel_file *file = &parcel->files[parcel->count];

    if (parcel->count == PARCEL_MAX_FILES || !name || name[0] == '\0' || name[0] == '.' ||
        strlen(name) >= sizeof file->name || strchr(name, '/') ||
        (parcel->count > 0 && strcmp(file[-1].name, name) >= 0)) {
        return NULL;
    }
    *file = (struct parcel_file){.descriptor = -1};
    memcpy(file->name, name, strlen(name) + 1);
    parcel->count++;
    return file;
}

static bool open_file(struct parcel_file *file, const char *folder, int flags)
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

static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

opd_status parcel_open(struct parcel *parcel, const char *folder, opd_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_visible, by_name);
    opd_status status = count < 0 ? file_failure("read", folder, error) : OPD_OK;

    *parcel = (struct parcel){0};
    for (int i = 0; i < count; i++) {
        struct parcel_file *file = status ? NULL : add_file(parcel, entries[i]->d_name);
        struct stat facts;

        errno = EBADMSG;
        if (file && open_file(file, folder, O_RDONLY) && fstat(file->descriptor, &facts) == 0 &&
            S_ISREG(facts.st_mode)) {
            file->size = (uint64_t)facts.st_size;
            parcel->size += file->size;
        } else if (!status) {
            status = file_failure("read the files in", folder, error);
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

bool parcel_is_digest(const char *text)
{
    return strspn(text, "0123456789abcdef") == PARCEL_DIGEST_DIGITS && !text[PARCEL_DIGEST_DIGITS];
}

static bool unpack_file(struct parcel *parcel, const msgpack_object *entry, msgpack_zone *zone)
{
    bool pair = entry->type == MSGPACK_OBJECT_ARRAY && entry->via.array.size == 2;
    struct parcel_file *file =
        pair ? add_file(parcel, unpack_string(&entry->via.array.ptr[0], zone)) : NULL;
    int64_t size;

    if (!file || !unpack_int(&entry->via.array.ptr[1], &size) || (uint64_t)size > LARGEST_FILE) {
        return false;
    }
    file->size = (uint64_t)size;
    parcel->size += file->size;
    return true;
}

opd_status parcel_unpack(struct parcel *parcel, const struct letter *offer, opd_error *error)
{
    const char *digest = unpack_string(letter_field(offer, "digest"), offer->unpacked.zone);
    const msgpack_object *files = letter_field(offer, "files");
    bool valid = digest && parcel_is_digest(digest) && files && files->type == MSGPACK_OBJECT_ARRAY;

    *parcel = (struct parcel){0};
    for (uint32_t i = 0; valid && i < files->via.array.size; i++) {
        valid = unpack_file(parcel, &files->via.array.ptr[i], offer->unpacked.zone);
    }
    if (!valid) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "the offer of a model is malformed");
    }
    memcpy(parcel->digest, digest, sizeof parcel->digest);
    return OPD_OK;
}

void parcel_fini(struct parcel *parcel)
{
    for (size_t i = 0; i < parcel->count; i++) {
        if (parcel->files[i].descriptor >= 0) {
            (void)close(parcel->files[i].descriptor);
        }
    }
    *parcel = (struct parcel){0};
}

void parcel_pack(const struct parcel *parcel, struct pack *pack)
{
    pack_string(pack, "digest", parcel->digest);
    pack_array(pack, "files");
    for (size_t i = 0; i < parcel->count; i++) {
        pack_array(pack, NULL);
        pack_string(pack, NULL, parcel->files[i].name);
        pack_int(pack, NULL, (int64_t)parcel->files[i].size);
        pack_end(pack);
    }
    pack_end(pack);
}

opd_status parcel_create(struct parcel *parcel, const char *folder, opd_error *error)
{
    for (size_t i = 0; i < parcel->count; i++) {
        if (!open_file(&parcel->files[i], folder, O_WRONLY | O_CREAT | O_EXCL)) {
            return file_failure("create a file in", folder, error);
        }
    }
    return OPD_OK;
}

static opd_status transfer(const struct parcel *parcel, uint64_t offset, char *data, size_t size,
                           bool writing, opd_error *error)
{
    for (const struct parcel_file *file = parcel->files; size > 0;) {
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

opd_status parcel_read(const struct parcel *parcel, uint64_t offset, struct letter *chunk,
                       opd_error *error)
{
    return transfer(parcel, offset, chunk->body, chunk->size, false, error);
}

opd_status parcel_write(const struct parcel *parcel, uint64_t offset, const struct letter *chunk,
                        opd_error *error)
{
    return transfer(parcel, offset, chunk->body, chunk->size, true, error);
}

/* What is hashed is "NAME/SIZE\n" for each file, an empty line, and then the contents. */
static opd_status hash_into(const struct parcel *parcel, mbedtls_md_context_t *hash,
                            const atomic_bool *cancel, opd_error *error)
{
    char block[64 << 10];
    size_t size = 0;

    for (size_t i = 0; i < parcel->count; i++) {
        size += (size_t)snprintf(block + size, sizeof block - size, "%s/%" PRIu64 "\n",
                                 parcel->files[i].name, parcel->files[i].size);
    }
    block[size++] = '\n';
    for (uint64_t offset = 0; size > 0; offset += size) {
        if (*cancel || mbedtls_md_update(hash, (unsigned char *)block, size) != 0) {
            return OPD_FAIL(error, OPD_UNAVAILABLE, "hashing the model was cut short");
        }
        size = size_min(sizeof block, parcel->size - offset);
        if (transfer(parcel, offset, block, size, false, error)) {
            return error->status;
        }
    }
    return OPD_OK;
}

opd_status parcel_hash(struct parcel *parcel, const atomic_bool *cancel, opd_error *error)
{
    unsigned char digest[PARCEL_DIGEST_DIGITS / 2];
    mbedtls_md_context_t hash;

    mbedtls_md_init(&hash);
    bool failed = mbedtls_md_setup(&hash, mbedtls_md_info_from_type(MBEDTLS_MD_SHA256), 0) != 0 ||
                  mbedtls_md_starts(&hash) != 0;
    opd_status status = failed ? OPD_OK : hash_into(parcel, &hash, cancel, error);
    if (!status && (failed || mbedtls_md_finish(&hash, digest) != 0)) {
        status = OPD_FAIL(error, OPD_UNAVAILABLE, "cannot compute SHA-256");
    }
    for (size_t i = 0; !status && i < sizeof digest; i++) {
        (void)snprintf(&parcel->digest[2 * i], 3, "%02x", digest[i]);
    }
    mbedtls_md_free(&hash);
    return status;
}
