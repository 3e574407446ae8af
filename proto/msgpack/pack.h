/* Writes msgpack. Failure is sticky, so a message is written whole and checked once. */
#ifndef PROTO_MSGPACK_PACK_H
#define PROTO_MSGPACK_PACK_H

#include <opd/types.h>

#define PACK_MAX_DEPTH 16
#define PROTOCOL_VERSION 1 /* the `v` of every request and reply */

struct pack {
    char *data;
    size_t size; /* keeps counting when fixed memory is full, and so tells how much is needed */
    size_t capacity;
    bool fixed;
    bool failed; /* out of memory, or out of fixed memory */
    int depth;
    struct {
        size_t header;
        uint32_t items;
        bool map;
    } open[PACK_MAX_DEPTH];
};

void pack_init(struct pack *pack);                                    /* grows on the heap */
void pack_init_fixed(struct pack *pack, void *data, size_t capacity); /* the caller's memory */
void pack_fini(struct pack *pack);

/* Each call writes one item. In a map `key` is its key; elsewhere it is NULL. Containers count
 * their own items, and pack_end() closes the innermost. */
void pack_map(struct pack *pack, const char *key);
void pack_array(struct pack *pack, const char *key);
void pack_end(struct pack *pack);

void pack_nil(struct pack *pack, const char *key);
void pack_bool(struct pack *pack, const char *key, bool value);
void pack_int(struct pack *pack, const char *key, int64_t value);
void pack_int_or_nil(struct pack *pack, const char *key, bool present, int64_t value);
void pack_double(struct pack *pack, const char *key, double value);
void pack_ints(struct pack *pack, const char *key, size_t count, const int64_t *values);
void pack_doubles(struct pack *pack, const char *key, size_t count, const double *values);

/* Always 9 bytes, so that pack_patch() can set it later. Returns its position. */
size_t pack_placeholder(struct pack *pack, const char *key);
void pack_patch(struct pack *pack, size_t position, uint64_t value);

/* NULL is nil. In values and keys, bytes that are not UTF-8 become U+FFFD, since strict readers
 * would refuse the whole message. */
void pack_string(struct pack *pack, const char *key, const char *text);

/* Returns where the caller is to write `size` bytes, or NULL after failure. Unless the memory is
 * fixed, the address holds only until the next call. */
void *pack_bin(struct pack *pack, const char *key, size_t size);

/* One item that is msgpack already. */
void pack_raw(struct pack *pack, const char *key, const void *item, size_t size);

/* A reply's tensor: dense, with its explicit format and standard strides. Returns as pack_bin();
 * tensor->data is not read. */
void *pack_dense_tensor(struct pack *pack, const char *key, const opd_tensor *tensor);

/* Opens the map of a successful reply, for the caller to fill and end. */
void pack_success(struct pack *pack);

/* A whole failure reply. */
void pack_failure(struct pack *pack, const opd_error *error);

#endif
