#include "daemon/engine/runtime/weight_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <opd/plugin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/memory_limit.h"
#include "daemon/base/size.h"

enum {
    KEY_DIGITS = 32,
    NAME_BYTES = 64,
    SPARED_BYTES = 1 << 30, /* of the disk, for snapshots, which matter more */
    MOST_MAPPINGS = 16384,  /* a quarter of what Linux allows a process by default */
    TMPFS_SHARE = 8,        /* of the memory limit, since such files cannot be reclaimed */
    DISK_SHARE = 4,         /* of its size, by default */
    ALLOWANCE_SHARE = 32,   /* of the limit; each process may write that much unseen by others */
};

static const size_t largest_default = (size_t)8 << 30;

/* It also serves as the padding. */
struct trailer {
    struct digest checksum;
    char zeros[OPD_PADDING - sizeof(struct digest)];
};

struct cached_file {
    char name[NAME_BYTES];
    size_t bytes;
    struct timespec used;
};

void weight_cache_init(struct weight_cache *cache, const char *state_folder, size_t max_bytes)
{
    *cache = (struct weight_cache){.max_bytes = max_bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
    if (snprintf(cache->folder, PATH_MAX, "%s/weights", state_folder) >= PATH_MAX) {
        cache->folder[0] = '\0';
    }
}

static struct trailer make_trailer(const struct digest *key, const void *data, size_t bytes)
{
    struct trailer trailer = {.checksum = *key};

    digest_add(&trailer.checksum, data, bytes);
    return trailer;
}

static void name_file(char name[static NAME_BYTES], const struct digest *key)
{
    (void)snprintf(name, NAME_BYTES, "%016" PRIx64 "%016" PRIx64, key->words[0], key->words[1]);
}

/* Opens only what this user owns, since the state folder may be open to others. */
static int open_own(int folder, const char *name, int flags, struct stat *facts)
{
    int fd = openat(folder, name, flags | O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

    if (fd >= 0 && (fstat(fd, facts) != 0 || facts->st_uid != geteuid())) {
        (void)close(fd);
        errno = EPERM;
        return -1;
    }
    return fd;
}

static int open_folder(const struct weight_cache *cache)
{
    struct stat facts;

    return open_own(AT_FDCWD, cache->folder, O_DIRECTORY, &facts);
}

/* ---- Reading ---- */

/* The lease and the lock, which marks the file as in use, last as long as the mapping. */
static char *map_checked(int fd, size_t size, const struct digest *key)
{
    errno = EBADMSG;
    if (size < sizeof(struct trailer) || fcntl(fd, F_SETOWN, getpid()) != 0 ||
        fcntl(fd, F_SETLEASE, F_RDLCK) != 0 || lseek(fd, 0, SEEK_END) != (off_t)size) {
        return NULL;
    }
    (void)flock(fd, LOCK_SH | LOCK_NB);
    char *data = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) {
        return NULL;
    }
    (void)madvise(data, size, MADV_HUGEPAGE); /* only a hint */

    /* This reports a disk's error, where reading would raise SIGBUS. Old kernels lack it. */
    if (madvise(data, size, MADV_POPULATE_READ) == 0 || errno == EINVAL) {
        size_t bytes = size - sizeof(struct trailer);
        struct trailer trailer = make_trailer(key, data, bytes);

        if (memcmp(&trailer, data + bytes, sizeof trailer) == 0) {
            return data;
        }
        errno = EBADMSG;
    }
    (void)munmap(data, size);
    return NULL;
}

/* Removes a file that cannot be used. Sets errno if it fails. */
static struct weight_mapping *map_file(struct weight_cache *cache, int folder,
                                       const struct digest *key)
{
    struct weight_mapping *mapping = malloc(sizeof *mapping);
    char name[NAME_BYTES];
    struct stat facts;

    name_file(name, key);
    int fd = mapping ? open_own(folder, name, 0, &facts) : -1;
    char *data = fd < 0 ? NULL : map_checked(fd, (size_t)facts.st_size, key);
    int cause = errno;
    if (data) {
        (void)futimens(fd, NULL);
        *mapping = (struct weight_mapping){.data = data,
                                           .bytes = (size_t)facts.st_size - sizeof(struct trailer)};
        (void)pthread_mutex_lock(&cache->lock);
        LIST_INSERT_HEAD(&cache->mappings, mapping, entry);
        cache->mapping_count++;
        (void)pthread_mutex_unlock(&cache->lock);
    } else {
        if (cause == EBADMSG) {
            log_warning("%s/%s is damaged, so its weights are packed again", cache->folder, name);
        }
        if (cause != ENOENT && cause != ENOMEM && cause != EMFILE) {
            (void)unlinkat(folder, name, 0);
        }
        free(mapping);
    }
    if (fd >= 0) {
        (void)close(fd);
    }
    errno = cause;
    return data ? mapping : NULL;
}

static bool may_map(struct weight_cache *cache)
{
    (void)pthread_mutex_lock(&cache->lock);
    bool may = cache->mapping_count < MOST_MAPPINGS;
    (void)pthread_mutex_unlock(&cache->lock);
    return may;
}

struct weight_mapping *weight_cache_find(struct weight_cache *cache, const struct digest *key)
{
    int folder = may_map(cache) ? open_folder(cache) : -1;

    if (folder < 0) {
        return NULL;
    }
    struct weight_mapping *mapping = map_file(cache, folder, key);
    (void)close(folder);
    return mapping;
}

void weight_cache_unmap(struct weight_cache *cache, struct weight_mapping *mapping)
{
    (void)pthread_mutex_lock(&cache->lock);
    LIST_REMOVE(mapping, entry);
    cache->mapping_count--;
    (void)pthread_mutex_unlock(&cache->lock);
    (void)munmap(mapping->data, mapping->bytes + sizeof(struct trailer));
    free(mapping);
}

void weight_cache_trim(struct weight_cache *cache)
{
    (void)pthread_mutex_lock(&cache->lock);
    for (const struct weight_mapping *mapping = LIST_FIRST(&cache->mappings); mapping;
         mapping = LIST_NEXT(mapping, entry)) {
        if (!mapping->resident) {
            (void)madvise(mapping->data, mapping->bytes + sizeof(struct trailer), MADV_DONTNEED);
        }
    }
    (void)pthread_mutex_unlock(&cache->lock);
}

/* ---- Making room ---- */

static int is_cached_file(const struct dirent *entry)
{
    return strspn(entry->d_name, "0123456789abcdef") == KEY_DIGITS &&
           strlen(entry->d_name) < NAME_BYTES;
}

static int compare_use(const void *left, const void *right)
{
    const struct timespec *a = &((const struct cached_file *)left)->used;
    const struct timespec *b = &((const struct cached_file *)right)->used;

    return a->tv_sec != b->tv_sec ? (a->tv_sec > b->tv_sec) - (a->tv_sec < b->tv_sec)
                                  : (a->tv_nsec > b->tv_nsec) - (a->tv_nsec < b->tv_nsec);
}

/* From the least recently used on, with the drafts of dead workers among them; or NULL. */
static struct cached_file *list_files(int folder, size_t *count, size_t *total)
{
    struct dirent **entries;
    int found = scandirat(folder, ".", &entries, is_cached_file, NULL);

    if (found < 0) {
        return NULL;
    }
    struct cached_file *files = calloc((size_t)found + 1, sizeof *files);
    for (int i = 0; i < found; i++) {
        struct stat facts;

        if (files && fstatat(folder, entries[i]->d_name, &facts, AT_SYMLINK_NOFOLLOW) == 0) {
            struct cached_file *file = &files[(*count)++];

            *file = (struct cached_file){.bytes = (size_t)facts.st_size, .used = facts.st_mtim};
            memcpy(file->name, entries[i]->d_name, strlen(entries[i]->d_name));
            *total = size_add(*total, file->bytes);
        }
        free(entries[i]);
    }
    free(entries);
    if (files) {
        qsort(files, *count, sizeof *files, compare_use);
    }
    return files;
}

/* Removing a file that is mapped would free nothing, and end its sharing. */
static bool remove_unused(int folder, const char *name)
{
    struct stat facts;
    int fd = open_own(folder, name, 0, &facts);
    bool used = fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) != 0;
    bool removed = !used && unlinkat(folder, name, 0) == 0;

    if (fd >= 0) {
        (void)close(fd);
    }
    return removed;
}

static size_t free_bytes(const struct statfs *disk)
{
    return size_multiply(disk->f_bavail, (size_t)disk->f_bsize);
}

static size_t most_bytes(const struct weight_cache *cache, const struct statfs *disk)
{
    size_t size = size_multiply(disk->f_blocks, (size_t)disk->f_bsize);

    return cache->max_bytes ? cache->max_bytes : size_min(size / DISK_SHARE, largest_default);
}

static size_t find_limit(const struct weight_cache *cache, int folder, size_t total)
{
    struct statfs disk;

    if (fstatfs(folder, &disk) != 0) {
        return 0;
    }
    size_t room = size_add(free_bytes(&disk), total);
    size_t limit = size_min(most_bytes(cache, &disk), size_subtract(room, SPARED_BYTES) / 2);
    return disk.f_type == TMPFS_MAGIC ? size_min(limit, memory_limit() / TMPFS_SHARE) : limit;
}

/* Returns how much may be written now, which is at least `bytes` unless that cannot fit. */
static size_t make_room(const struct weight_cache *cache, int folder, size_t bytes)
{
    size_t count = 0;
    size_t total = 0;
    struct cached_file *files = list_files(folder, &count, &total);
    size_t limit = files ? find_limit(cache, folder, total) : 0;
    size_t wanted = size_max(bytes, limit / ALLOWANCE_SHARE);
    size_t kept = bytes <= limit ? limit - wanted : limit;

    for (size_t i = 0; i < count && total > kept; i++) {
        total -= remove_unused(folder, files[i].name) ? files[i].bytes : 0;
    }
    free(files);
    return size_min(size_subtract(limit, total), wanted);
}

static bool reserve(struct weight_cache *cache, int folder, size_t bytes)
{
    (void)pthread_mutex_lock(&cache->lock);
    if (cache->allowance < bytes) {
        cache->allowance = make_room(cache, folder, bytes);
    }
    bool fits = cache->allowance >= bytes;
    cache->allowance -= fits ? bytes : 0;
    (void)pthread_mutex_unlock(&cache->lock);
    errno = ENOSPC;
    return fits;
}

void weight_cache_yield_space(struct weight_cache *cache)
{
    int folder = open_folder(cache);
    size_t count = 0;
    size_t total = 0;
    struct statfs disk;

    if (folder < 0) {
        return;
    }
    bool is_short = fstatfs(folder, &disk) == 0 && free_bytes(&disk) < largest_default;
    struct cached_file *files = is_short ? list_files(folder, &count, &total) : NULL;
    for (size_t i = 0; files && i < count; i++) {
        (void)remove_unused(folder, files[i].name);
    }
    free(files);
    (void)close(folder);
}

/* ---- Writing ---- */

static bool write_all(int fd, const char *data, size_t bytes)
{
    for (ssize_t done = 0; bytes > 0; data += done, bytes -= (size_t)done) {
        if ((done = TEMP_FAILURE_RETRY(write(fd, data, bytes))) <= 0) {
            return false;
        }
    }
    return true;
}

/* The first to finish wins, so that all map the same file. The checksum makes fsync needless. */
static bool write_file(int folder, const struct digest *key, const void *data, size_t bytes)
{
    struct trailer trailer = make_trailer(key, data, bytes);
    char name[NAME_BYTES];
    char draft[NAME_BYTES];

    name_file(name, key);
    (void)snprintf(draft, sizeof draft, "%.*s.%08" PRIx32, KEY_DIGITS, name, arc4random());
    int fd = openat(folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    if (fd < 0) {
        return false;
    }
    bool written = write_all(fd, data, bytes) && write_all(fd, (char *)&trailer, sizeof trailer);
    written = close(fd) == 0 && written &&
              (linkat(folder, draft, folder, name, 0) == 0 || errno == EEXIST);
    int cause = errno;
    (void)unlinkat(folder, draft, 0);
    errno = cause;
    return written;
}

struct weight_mapping *weight_cache_add(struct weight_cache *cache, const struct digest *key,
                                        const void *data, size_t bytes)
{
    if (!may_map(cache)) {
        return NULL;
    }
    int folder = mkdir(cache->folder, 0700) == 0 || errno == EEXIST ? open_folder(cache) : -1;
    struct weight_mapping *mapping = folder < 0 ? NULL : map_file(cache, folder, key);

    if (!mapping && folder >= 0 && reserve(cache, folder, bytes + sizeof(struct trailer)) &&
        write_file(folder, key, data, bytes)) {
        mapping = map_file(cache, folder, key);
    }
    if (!mapping && !atomic_exchange(&cache->warned, true)) {
        log_warning("cannot keep packed weights in %s, so this worker holds its own copy: %s",
                    cache->folder, strerror(errno));
    }
    if (folder >= 0) {
        (void)close(folder);
    }
    return mapping;
}
