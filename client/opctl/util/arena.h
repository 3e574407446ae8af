/* Memory and text that last as long as the command. Running out of memory ends the program. */
#ifndef OPCTL_UTIL_ARENA_H
#define OPCTL_UTIL_ARENA_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* `json` is the form in which a lack of memory is reported. */
void arena_init(bool json);

__attribute__((returns_nonnull)) void *arena_array(size_t count, size_t size); /* zeroed */
__attribute__((returns_nonnull, format(printf, 1, 2))) char *arena_text(const char *format, ...);
__attribute__((returns_nonnull, format(printf, 1, 0))) char *arena_vtext(const char *format,
                                                                         va_list arguments);

/* `list` with `item` added, after `separator` unless `list` is empty. */
const char *arena_join(const char *list, const char *separator, const char *item);
/* A copy that is safe on one line of a terminal. */
const char *escaped(const char *text);

/* Takes over memory from malloc(), and returns it. */
__attribute__((returns_nonnull)) void *arena_adopt(void *memory);

/* For a command that goes on and on: frees all that was made after the mark, or all for NULL. */
const struct arena_block *arena_mark(void);
void arena_release(const struct arena_block *mark);

/* Returns `memory`, which must not be NULL. */
__attribute__((returns_nonnull)) void *must_have(void *memory);
__attribute__((noreturn)) void fail_out_of_memory(void);

#endif
