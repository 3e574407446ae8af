/* Memory for tensors and weights, as the plugin ABI promises it. Any thread may call.
 *
 * The kernel promises memory that it lacks, and kills a process once the pages are touched. So a
 * large block is given only if memory_available() allows it. */
#ifndef BASE_MEMORY_H
#define BASE_MEMORY_H

#include <opd/types.h>

/* Uninitialised, aligned to OPD_ALIGNMENT and followed by OPD_PADDING, or NULL. Large blocks lie on
 * huge pages, and go back to the system when freed. */
void *memory_allocate(size_t bytes);
void memory_free(void *memory);
size_t memory_size(const void *memory); /* as it was asked for */

/* The bytes that this thread has allocated less those it has freed, modulo 2^64. The difference
 * across a call into a plugin is what that call keeps. */
size_t memory_balance(void);

/* Whether this much more would fit now. It reserves nothing. */
bool memory_fits(size_t bytes);

/* Gives mapped memory the pages that it lacks, and keeps its contents. False if they do not fit. */
bool memory_commit(void *memory, size_t bytes);

/* If the last of these calls on this thread failed because too little is available, sets an
 * OPD_TOO_LARGE error that gives the numbers. It does so once. */
bool memory_was_refused(opd_error *error);

/* How often it has done so on this thread. */
size_t memory_refusals(void);

#define FAIL_NO_MEMORY(error)                                                                      \
    (memory_was_refused(error) ? OPD_TOO_LARGE                                                     \
                               : OPD_FAIL(error, OPD_OVERLOADED, "the worker is out of memory"))

#endif
