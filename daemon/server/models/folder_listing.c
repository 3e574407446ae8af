#include "daemon/server/models/listing.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/base/map.h"
#include "daemon/base/size.h"

#define SUFFIX ".onnx"

/* Failure is sticky. */
static void *need(struct listing *listing, void *memory)
{
    if (!memory) {
        opd_error_set(&listing->error, OPD_OVERLOADED, "out of memory");
    }
    return memory;
}

__attribute__((format(printf, 2, 3))) static const char *keep(struct listing *listing,
                                                              const char *format, ...)
{
    char text[2 * PATH_MAX];
    va_list arguments;

    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return need(listing, pool_string(&listing->pool, text));
}

static void warn(struct listing *listing, const char *name, const char *path, const char *why)
{
    struct warning *grown =
        pool_grow(&listing->pool, listing->warnings, listing->warning_count, sizeof *grown);

    if (need(listing, grown)) {
        listing->warnings = grown;
        grown[listing->warning_count++] = (struct warning){
            .name = keep(listing, "%s", name), .text = keep(listing, "ignoring %s: %s", path, why)};
    }
}

static bool join(char path[PATH_MAX], const char *folder, const char *name, const char *ending)
{
    errno = ENAMETOOLONG;
    return snprintf(path, PATH_MAX, "%s/%s%s", folder, name, ending) < PATH_MAX;
}

static bool ends_in(const char *name, const char *ending)
{
    size_t size = strlen(name);

    return size > strlen(ending) && strcmp(name + size - strlen(ending), ending) == 0;
}

/* The next name that is not hidden. NULL at the end, and then errno tells whether it failed. */
static const char *next_name(DIR *folder)
{
    struct dirent *entry;

    do {
        errno = 0;
        entry = readdir(folder);
    } while (entry && entry->d_name[0] == '.');
    return entry ? entry->d_name : NULL;
}

/* Stamps are summed, so that the order of a folder does not matter. */
static uint64_t stamp_of(const char *path, const struct stat *file)
{
    uint64_t facts[] = {
        hash_bytes(path, strlen(path)),  file->st_ino,
        (uint64_t)file->st_size,         (uint64_t)file->st_mtim.tv_sec,
        (uint64_t)file->st_mtim.tv_nsec, (uint64_t)file->st_ctim.tv_sec,
        (uint64_t)file->st_ctim.tv_nsec,
    };

    return hash_bytes(facts, sizeof facts);
}

uint64_t file_stamp(const char *path)
{
    struct stat file;

    return stat(path, &file) == 0 || lstat(path, &file) == 0 ? stamp_of(path, &file) : 0;
}

static uint64_t stamp_file(const char *folder, const char *name, const char *ending)
{
    char path[PATH_MAX];

    return join(path, folder, name, ending) ? file_stamp(path) : 0;
}

static uint64_t stamp_settings(const char *root, const char *name)
{
    return stamp_file(root, name, ".ini") + stamp_file(root, name, "/config.ini");
}

/* NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it */
static uint64_t stamp_tree(const char *folder, int depth)
{
    DIR *entries = opendir(folder);
    uint64_t stamp = 0;

    if (!entries) {
        return 0;
    }
    for (const char *name = next_name(entries); name; name = next_name(entries)) {
        char path[PATH_MAX];
        struct stat file;

        if (!join(path, folder, name, "") || stat(path, &file) != 0) {
            continue;
        }
        if (!S_ISDIR(file.st_mode)) {
            stamp += stamp_of(path, &file);
        } else if (depth > 0) {
            stamp += stamp_tree(path, depth - 1);
        }
    }
    (void)closedir(entries);
    return stamp;
}

static const char *fault_of(struct listing *listing, const char *path)
{
    struct stat file;

    if (stat(path, &file) != 0) {
        return keep(listing, "cannot read %s: %s", path, strerror(errno));
    }
    return S_ISREG(file.st_mode) ? NULL : keep(listing, "%s is not a regular file", path);
}

static void add(struct listing *listing, const char *name, int64_t version, const char *path,
                struct stamp stamp)
{
    struct entry *grown =
        pool_grow(&listing->pool, listing->entries, listing->count, sizeof *grown);

    if (need(listing, grown)) {
        listing->entries = grown;
        grown[listing->count++] = (struct entry){.name = keep(listing, "%s", name),
                                                 .version = version,
                                                 .path = keep(listing, "%s", path),
                                                 .stamp = stamp,
                                                 .fault = fault_of(listing, path)};
    }
}

static void add_unreadable(struct listing *listing, const char *name, const char *path)
{
    warn(listing, name, path, strerror(errno));
    add(listing, name, 0, path, (struct stamp){0});
}

static void add_single(struct listing *listing, const char *file, const char *path)
{
    static const char *const endings[] = {"", ".data", "_data"};
    char name[NAME_MAX + 1];

    (void)snprintf(name, sizeof name, "%.*s", (int)(strlen(file) - strlen(SUFFIX)), file);
    struct stamp stamp = {.own = stamp_settings(listing->root, name)};
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        stamp.own += stamp_file(listing->root, file, endings[i]);
    }
    add(listing, name, 1, path, stamp);
}

/* 0 unless the name is a positive number, written plainly. */
static int64_t version_of(const char *name)
{
    size_t digits = strspn(name, "0123456789");

    return name[0] != '0' && name[digits] == '\0' && digits <= 18 ? strtoll(name, NULL, 10) : 0;
}

static void add_version(struct listing *listing, const char *name, const char *folder,
                        const char *child, struct stamp stamp)
{
    int64_t version = version_of(child);
    char inner[PATH_MAX];
    char path[PATH_MAX];
    struct stat link;

    if (!join(inner, folder, child, "") || !join(path, inner, "model", SUFFIX)) {
        return;
    }
    bool present = lstat(path, &link) == 0;
    if (version > 0 && present) {
        stamp.own += stamp_tree(inner, LISTING_DATA_DEPTH);
        add(listing, name, version, path, stamp);
    } else if (version > 0 && errno != ENOENT && errno != ENOTDIR) {
        add_unreadable(listing, name, inner);
    } else if (present || version > 0 || ends_in(child, SUFFIX)) {
        warn(listing, name, inner,
             "a model is NAME" SUFFIX " or NAME/VERSION/model" SUFFIX ", with a VERSION such as 1");
    } else if (strcmp(child, "config.pbtxt") == 0) {
        warn(listing, name, inner,
             "opd does not read Triton's settings; its own go in config.ini beside it");
    }
}

static void add_versions(struct listing *listing, const char *name, const char *folder)
{
    struct stamp stamp = {stamp_settings(listing->root, name), stamp_tree(folder, 0)};
    DIR *entries = opendir(folder);

    if (!entries) {
        add_unreadable(listing, name, folder);
        return;
    }
    for (const char *child = next_name(entries); child; child = next_name(entries)) {
        add_version(listing, name, folder, child, stamp);
    }
    if (errno != 0) {
        add_unreadable(listing, name, folder);
    }
    (void)closedir(entries);
}

/* Returns what the file adds to every model's `near`. */
static uint64_t add_child(struct listing *listing, const char *name)
{
    char path[PATH_MAX];
    struct stat file;

    if (!join(path, listing->root, name, "")) {
        return 0;
    }
    bool known = stat(path, &file) == 0;
    if (known && S_ISDIR(file.st_mode)) {
        add_versions(listing, name, path);
    } else if (ends_in(name, SUFFIX)) {
        add_single(listing, name, path);
    } else if (!known && errno != ENOENT) {
        add_unreadable(listing, name, path);
    } else if (known && !strstr(name, SUFFIX) && !strstr(name, ".labels") &&
               !ends_in(name, ".ini")) {
        return stamp_of(path, &file);
    }
    return 0;
}

static int compare_entries(const void *left, const void *right)
{
    const struct entry *a = left;
    const struct entry *b = right;
    int order = strcmp(a->name, b->name);

    if (order == 0 && a->version != b->version) {
        return a->version > b->version ? -1 : 1;
    }
    return order ? order : strcmp(a->path, b->path);
}

/* Sorts the entries, and makes one of two that claim the same version. */
static void put_in_order(struct listing *listing, uint64_t near)
{
    size_t kept = 0;

    qsort(listing->entries, listing->count, sizeof *listing->entries, compare_entries);
    for (size_t i = 0; i < listing->count; i++) {
        struct entry entry = listing->entries[i];
        struct entry *last = kept ? &listing->entries[kept - 1] : NULL;

        if (last && last->version == entry.version && strcmp(last->name, entry.name) == 0) {
            last->stamp.own += entry.stamp.own;
            last->fault =
                keep(listing, "%s and %s are both version 1; remove one", last->path, entry.path);
        } else {
            entry.stamp.near += near;
            listing->entries[kept++] = entry;
        }
    }
    listing->count = kept;
}

void listing_track(struct listing *listing, const char *path)
{
    struct tracked *file = need(listing, pool_allocate(&listing->pool, 1, sizeof *file));
    const char *kept = need(listing, pool_string(&listing->pool, path));

    if (file && kept && map_put(&listing->tracked, kept, strlen(kept), file)) {
        *file = (struct tracked){.path = kept, .next = listing->files};
        listing->files = file;
    }
}

bool listing_add_stamp(const struct listing *listing, const char *path, uint64_t *stamp)
{
    const struct tracked *file = map_find(&listing->tracked, path, strlen(path));

    *stamp += file ? file->stamp : 0;
    return file != NULL;
}

void listing_read(struct listing *listing, const char *folder)
{
    char root[PATH_MAX];
    uint64_t near = 0;

    for (struct tracked *file = listing->files; file; file = file->next) {
        file->stamp = file_stamp(file->path);
    }
    DIR *entries = realpath(folder, root) ? opendir(root) : NULL;
    listing->root = entries ? keep(listing, "%s", root) : NULL;
    if (listing->root) {
        for (const char *name = next_name(entries); name; name = next_name(entries)) {
            near += add_child(listing, name);
        }
    }
    if (!listing->root || errno != 0) {
        opd_error_set(&listing->error, OPD_UNAVAILABLE, "cannot read the models folder %s: %s",
                      folder, strerror(errno));
    }
    if (entries) {
        (void)closedir(entries);
    }
    if (listing->error.status == OPD_OK && listing->count > 0) {
        put_in_order(listing, near);
    }
    if (listing->error.status != OPD_OK) {
        listing->count = 0;
        listing->warning_count = 0;
    }
}

void listing_fini(struct listing *listing)
{
    map_fini(&listing->tracked);
    pool_fini(&listing->pool);
    *listing = (struct listing){0};
}

struct versions listing_find(const struct listing *listing, const char *name)
{
    size_t first = 0;
    size_t count = 0;

    for (size_t end = listing->count; first < end;) {
        size_t middle = first + (end - first) / 2;

        if (strcmp(listing->entries[middle].name, name) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    while (first + count < listing->count &&
           strcmp(listing->entries[first + count].name, name) == 0) {
        count++;
    }
    return (struct versions){count ? &listing->entries[first] : NULL, count};
}

const struct entry *versions_find(struct versions versions, int64_t version)
{
    for (size_t i = 0; i < versions.count; i++) {
        if (versions.entries[i].version == version) {
            return &versions.entries[i];
        }
    }
    return NULL;
}
