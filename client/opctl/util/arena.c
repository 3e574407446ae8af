#include "client/opctl/util/arena.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/util/text.h"

static struct arena_block {
    struct arena_block *next;
    void *memory;
} * blocks;
static bool as_json;

void fail_out_of_memory(void)
{
    if (as_json) {
        (void)puts("{\"v\": 1, \"ok\": false, "
                   "\"error\": {\"code\": \"too_large\", \"message\": \"out of memory\"}}");
    } else {
        (void)fputs("opctl: too_large: out of memory\n", stderr);
    }
    (void)fflush(stdout);
    _exit(EXIT_FAILURE);
}

void *must_have(void *memory)
{
    if (!memory) {
        fail_out_of_memory();
    }
    return memory;
}

static void *json_allocate(size_t size)
{
    return must_have(malloc(size));
}

void arena_init(bool json)
{
    as_json = json;
    json_set_alloc_funcs(json_allocate, free);
}

void *arena_adopt(void *memory)
{
    struct arena_block *block = must_have(malloc(sizeof *block));

    *block = (struct arena_block){blocks, must_have(memory)};
    blocks = block;
    return memory;
}

void *arena_array(size_t count, size_t size)
{
    return arena_adopt(calloc(count ? count : 1, size));
}

char *arena_vtext(const char *format, va_list arguments)
{
    char *text;

    return arena_adopt(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *arena_text(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    char *text = arena_vtext(format, arguments);
    va_end(arguments);
    return text;
}

const char *arena_join(const char *list, const char *separator, const char *item)
{
    return list[0] == '\0' ? item : arena_text("%s%s%s", list, separator, item);
}

const char *escaped(const char *text)
{
    size_t size = strlen(text);
    char *safe = arena_array(size + 1, sizeof "xNN");

    text_escape(safe, (size + 1) * sizeof "xNN", text, size);
    return safe;
}

const struct arena_block *arena_mark(void)
{
    return blocks;
}

void arena_release(const struct arena_block *mark)
{
    while (blocks != mark) {
        struct arena_block *block = blocks;

        blocks = block->next;
        free(block->memory);
        free(block);
    }
}
