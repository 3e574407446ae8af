/* Memory that lasts as long as the command. Running out of it ends the program. */
#ifndef OPCTL_SCRATCH_H
#define OPCTL_SCRATCH_H

#include <stdarg.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

__attribute__((returns_nonnull)) void *scratch_array(size_t count, size_t size); /* zeroed */
__attribute__((returns_nonnull, format(printf, 1, 2))) char *scratch_text(const char *format, ...);
__attribute__((returns_nonnull, format(printf, 1, 0))) char *scratch_vtext(const char *format,
                                                                           va_list arguments);

/* `list` with `item` added, after `separator` unless `list` is empty. */
const char *scratch_join(const char *list, const char *separator, const char *item);

/* Takes over memory from malloc(), and returns it. */
__attribute__((returns_nonnull)) void *scratch_adopt(void *memory);

/* For a command that goes on and on: frees all that was made after the mark. */
const struct block *scratch_mark(void);
void scratch_release(const struct block *mark);

void scratch_fini(void);

/* Returns `memory`, which must not be NULL. */
__attribute__((returns_nonnull)) void *must_have(void *memory);

#endif
