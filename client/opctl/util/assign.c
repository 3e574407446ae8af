#include "client/opctl/util/assign.h"

#include "client/opctl/util/arena.h"
#include "client/opctl/util/report.h"

#include <string.h>

const char *words_text(const struct words *words)
{
    const char *text = "";

    for (size_t i = 0; i < words->count; i++) {
        text = arena_join(text, ", ", words->items[i]);
    }
    return words->count > 0 ? text : "none";
}

/* Names may hold any character, so the word is matched against them and not split. */
static bool assign_named(struct assignment *assignment, const char *word, const struct words *names)
{
    for (size_t i = 0; i < names->count; i++) {
        size_t length = strlen(names->items[i]);

        if (strncmp(word, names->items[i], length) == 0 && word[length] == '=') {
            assignment->named[i] = word + length + 1;
            return true;
        }
    }
    return false;
}

struct assignment assign(const struct words *words, const struct words *names, const char *noun)
{
    struct assignment assignment = {
        .named = arena_array(names->count, sizeof *assignment.named),
        .unnamed.items = arena_array(words->count, sizeof *words->items),
    };

    for (size_t i = 0; i < words->count; i++) {
        const char *word = words->items[i];
        size_t length = strcspn(word, "=/"); /* ./a=b.npy is a file */

        if (assign_named(&assignment, word, names)) {
            continue;
        }
        if (word[length] == '=') {
            fail(OPD_INVALID_ARGUMENT, "there is no %s \"%.*s\"; the %ss are: %s", noun,
                 (int)length, word, noun, words_text(names));
        }
        assignment.unnamed.items[assignment.unnamed.count++] = word;
    }
    return assignment;
}

const char *assigned(const struct assignment *assignment, size_t index)
{
    const struct words *unnamed = &assignment->unnamed;

    if (assignment->named[index] || unnamed->count == 0) {
        return assignment->named[index];
    }
    return unnamed->items[unnamed->count - 1];
}
