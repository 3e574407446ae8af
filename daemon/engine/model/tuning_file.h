/* What `tune` has learnt of one model on this machine, and the file that keeps it.
 *
 * The file is text. Its head names the format, the CPU and the plugins, and one whose head differs
 * from this worker's is stale. Then comes one line per kind of step, and a checksum of all that:
 *
 *     opd-tuning 1
 *     cpu AMD EPYC, features 0x1, caches 32768 524288 33554432
 *     plugins reference=0.1.0 simd=0.1.0 xnnpack=0.1.0
 *     Conv+Relu,1x64x56x56,64x64x3x3,64,9f3a01c2 <tab> simd/direct <tab> 870
 *     end 0123456789abcdef
 *
 * The number is the kernel's time in thousandths of the time of the planner's own choice. */
#ifndef ENGINE_MODEL_TUNING_FILE_H
#define ENGINE_MODEL_TUNING_FILE_H

#include <sys/stat.h>

#include "daemon/registry/registry.h"

struct tuning_record {
    const char *step;
    const char *kernel;
    int thousandths;
    struct tuning_record *next;
};

/* Zeroed, it is empty and has no file. */
struct tuning {
    char *path;
    struct stat seen; /* the file as it was last read; zero if there was none */
    struct pool pool;
    struct map by_step;
    struct tuning_record *records;
};

/* Names the file, which need not exist. */
opd_status tuning_init(struct tuning *tuning, const char *state_folder, const char *model,
                       opd_error *error);
void tuning_fini(struct tuning *tuning);

/* Reads the file if it has changed, as when another worker tuned, and says whether it had. One that
 * is damaged or stale draws a warning, and counts as empty. */
bool tuning_refresh(struct tuning *tuning, const struct registry *registry);

const struct tuning_record *tuning_find(const struct tuning *tuning, const char *step);

/* Adds or replaces, and copies the strings. */
opd_status tuning_set(struct tuning *tuning, const char *step, const char *kernel, int thousandths,
                      opd_error *error);

/* The hash that the format uses, which can be continued. */
#define TUNING_HASH_START 0xcbf29ce484222325
uint64_t tuning_hash(uint64_t hash, const void *data, size_t size);

/* Replaces the file atomically. */
opd_status tuning_save(const struct tuning *tuning, const struct registry *registry,
                       opd_error *error);

#endif
