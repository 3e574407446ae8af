#include "daemon/registry/digest.h"

#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum {
    CHUNK_BYTES = 256 << 10,
    /* A smaller file is quick to read, and could be replaced within one tick of the file clock. */
    LEAST_REMEMBERED_BYTES = 8 << 20,
    REMEMBERED_FILES = 1024,
};

void digest_add(struct digest *digest, const void *data, size_t bytes)
{
    XXH128_hash_t part = XXH3_128bits(data, bytes);
    uint64_t both[] = {digest->words[0], digest->words[1], part.low64, part.high64};
    XXH128_hash_t whole = XXH3_128bits(both, sizeof both);

    *digest = (struct digest){{whole.low64, whole.high64}};
}

void digest_add_number(struct digest *digest, uint64_t number)
{
    digest_add(digest, &number, sizeof number);
}

void digest_add_text(struct digest *digest, const char *text)
{
    digest_add(digest, text, strlen(text));
}

struct object_search {
    uintptr_t address;
    struct digest *digest;
};

static int add_if_holder(struct dl_phdr_info *object, size_t size, void *argument)
{
    const struct object_search *search = argument;
    const ElfW(Phdr) *segments = object->dlpi_phdr;
    bool holds = false;

    (void)size;
    for (size_t i = 0; i < object->dlpi_phnum; i++) {
        holds |= segments[i].p_type == PT_LOAD &&
                 search->address - object->dlpi_addr - segments[i].p_vaddr < segments[i].p_memsz;
    }
    for (size_t i = 0; holds && i < object->dlpi_phnum; i++) {
        if (segments[i].p_type == PT_LOAD && (segments[i].p_flags & (PF_R | PF_W)) == PF_R) {
            /* NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers */
            digest_add(search->digest, (const void *)(object->dlpi_addr + segments[i].p_vaddr),
                       segments[i].p_filesz);
        }
    }
    return holds;
}

void digest_add_object(struct digest *digest, const void *address)
{
    (void)dl_iterate_phdr(add_if_holder, &(struct object_search){(uintptr_t)address, digest});
}

static bool read_file(struct digest *digest, int fd)
{
    char *chunk = malloc(CHUNK_BYTES);
    ssize_t got = -1;

    *digest = (struct digest){0};
    for (off_t at = 0; chunk && (got = TEMP_FAILURE_RETRY(pread(fd, chunk, CHUNK_BYTES, at))) > 0;
         at += got) {
        digest_add(digest, chunk, (size_t)got);
    }
    free(chunk);
    return got == 0;
}

bool digest_of_file(struct digest *digest, int fd)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct {
        struct digest identity;
        struct digest contents;
    } files[REMEMBERED_FILES];
    static size_t count; /* the oldest is replaced */
    struct digest identity = {0};
    struct stat facts;
    bool known = false;

    if (fstat(fd, &facts) != 0) {
        return false;
    }
    uint64_t fields[] = {facts.st_dev, facts.st_ino, (uint64_t)facts.st_size,
                         (uint64_t)facts.st_ctim.tv_sec, (uint64_t)facts.st_ctim.tv_nsec};
    digest_add(&identity, fields, sizeof fields);
    (void)pthread_mutex_lock(&lock);
    for (size_t i = 0; !known && i < count && i < REMEMBERED_FILES; i++) {
        known = memcmp(&files[i].identity, &identity, sizeof identity) == 0;
        *digest = files[i].contents;
    }
    (void)pthread_mutex_unlock(&lock);
    if (!known && !read_file(digest, fd)) {
        return false;
    }
    if (!known && facts.st_size >= LEAST_REMEMBERED_BYTES) {
        (void)pthread_mutex_lock(&lock);
        files[count % REMEMBERED_FILES].identity = identity;
        files[count++ % REMEMBERED_FILES].contents = *digest;
        (void)pthread_mutex_unlock(&lock);
    }
    return true;
}
