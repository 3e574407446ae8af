/* A 128-bit hash of some contents, which names them in files that outlive the process. */
#ifndef REGISTRY_DIGEST_H
#define REGISTRY_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zeroed, it is that of nothing. */
struct digest {
    uint64_t words[2];
};

/* The result also depends on where one part ends and the next begins. */
void digest_add(struct digest *digest, const void *data, size_t bytes);
void digest_add_number(struct digest *digest, uint64_t number);
void digest_add_text(struct digest *digest, const char *text);

/* Adds the code and the constants of the shared object that holds this address. They are read from
 * memory, since an upgrade may have replaced the file. */
void digest_add_object(struct digest *digest, const void *address);

/* Sets it to that of a file's contents, or fails with errno set. A large file that has not changed
 * is read only once. */
bool digest_of_file(struct digest *digest, int fd);

static inline bool digest_is_set(const struct digest *digest)
{
    return digest->words[0] || digest->words[1];
}

#endif
