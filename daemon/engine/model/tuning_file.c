#include "daemon/engine/tune/tuning.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/memory.h"
#include "daemon/registry/host.h"

#define MAGIC "opd-tuning 1\n"

enum {
    LARGEST_FILE = 16 << 20,
    END_BYTES = sizeof "end 0123456789abcdef\n" - 1
};

bool tuning_init(struct tuning *tuning, const char *state_folder, const char *model)
{
    char *path;

    if (asprintf(&path, "%s/tuning/%s.txt", state_folder, model) < 0) {
        return false;
    }
    tuning->path = path;
    return true;
}

static void forget(struct tuning *tuning)
{
    map_fini(&tuning->by_step);
    pool_fini(&tuning->pool);
    tuning->verdicts = NULL;
}

void tuning_fini(struct tuning *tuning)
{
    forget(tuning);
    free(tuning->path);
}

const struct verdict *tuning_find(const struct tuning *tuning, const char *step)
{
    return map_find(&tuning->by_step, step, strlen(step));
}

bool tuning_set(struct tuning *tuning, const char *step, const char *kernel, int thousandths)
{
    struct verdict *verdict = map_find(&tuning->by_step, step, strlen(step));
    const char *kept = pool_string(&tuning->pool, kernel);

    if (!kept) {
        return false;
    }
    if (!verdict) {
        verdict = pool_allocate(&tuning->pool, 1, sizeof *verdict);
        if (!verdict || !(verdict->step = pool_string(&tuning->pool, step)) ||
            !map_put(&tuning->by_step, verdict->step, strlen(step), verdict)) {
            return false;
        }
        verdict->next = tuning->verdicts;
        tuning->verdicts = verdict;
    }
    verdict->kernel = kept;
    verdict->thousandths = thousandths;
    return true;
}

/* FNV-1a. It is part of the format, so it is not the hash of the maps, which is free to change. */
uint64_t tuning_hash(uint64_t hash, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x100000001b3;
    }
    return hash;
}

static void write_end(char end[END_BYTES + 1], const char *text, size_t size)
{
    (void)snprintf(end, END_BYTES + 1, "end %016" PRIx64 "\n",
                   tuning_hash(TUNING_HASH_START, text, size));
}

/* The head and the given verdicts, for free(), or NULL. */
static char *render(const struct registry *registry, const struct verdict *verdicts, size_t *size)
{
    const opd_host *host = registry->host;
    char *text = NULL;
    FILE *stream = open_memstream(&text, size);

    if (!stream) {
        return NULL;
    }
    (void)fprintf(stream, MAGIC "cpu %s, features %#" PRIx64 ", caches %zu %zu %zu\nplugins",
                  cpu_name(), host->cpu_features, host->cache_bytes[0], host->cache_bytes[1],
                  host->cache_bytes[2]);
    for (const struct plugin *plugin = registry->plugins; plugin; plugin = plugin->next) {
        if (!plugin->reason) {
            (void)fprintf(stream, " %s=%s", plugin->table.name, plugin->table.version);
        }
    }
    (void)fputc('\n', stream);
    for (const struct verdict *verdict = verdicts; verdict; verdict = verdict->next) {
        (void)fprintf(stream, "%s\t%s\t%d\n", verdict->step, verdict->kernel, verdict->thousandths);
    }
    bool failed = ferror(stream);
    if (fclose(stream) != 0 || failed) {
        free(text);
        return NULL;
    }
    return text;
}

static bool parse_verdicts(struct tuning *tuning, char *lines)
{
    for (char *line; (line = strsep(&lines, "\n")) && lines;) {
        const char *step = strsep(&line, "\t");
        const char *kernel = strsep(&line, "\t");
        long thousandths = line ? strtol(line, NULL, 10) : -1;

        if (thousandths < 0 || thousandths > 1000 ||
            !tuning_set(tuning, step, kernel, (int)thousandths)) {
            return false;
        }
    }
    return true;
}

/* Returns what is wrong with the text, or NULL. */
static const char *parse(struct tuning *tuning, const struct registry *registry, char *text,
                         size_t size)
{
    char end[END_BYTES + 1];
    size_t head_size;

    if (size < END_BYTES) {
        return "it is damaged";
    }
    if (strncmp(text, MAGIC, strlen("opd-tuning ")) == 0 &&
        strncmp(text, MAGIC, strlen(MAGIC)) != 0) {
        return "it is in a format that this version does not know";
    }
    size -= END_BYTES;
    write_end(end, text, size);
    if (memcmp(end, text + size, END_BYTES) != 0) {
        return "it is damaged";
    }
    text[size] = '\0';

    char *head = render(registry, NULL, &head_size);
    if (!head) {
        return strerror(ENOMEM);
    }
    bool current = size >= head_size && memcmp(head, text, head_size) == 0;
    free(head);
    if (!current) {
        return "it was made with another CPU or other plugins";
    }
    return parse_verdicts(tuning, text + head_size) ? NULL : "it is damaged";
}

static const char *read_file(struct tuning *tuning, const struct registry *registry)
{
    if (!S_ISREG(tuning->seen.st_mode) || tuning->seen.st_size > LARGEST_FILE) {
        return "it is not a tuning file";
    }
    FILE *file = fopen(tuning->path, "re");
    if (!file) {
        return strerror(errno);
    }
    size_t size = (size_t)tuning->seen.st_size;
    char *text = malloc(size + 1);
    const char *problem =
        text ? parse(tuning, registry, text, fread(text, 1, size, file)) : strerror(ENOMEM);
    free(text);
    (void)fclose(file);
    return problem;
}

bool tuning_refresh(struct tuning *tuning, const struct registry *registry)
{
    struct stat now;

    if (!tuning->path || stat(tuning->path, &now) != 0) {
        now = (struct stat){0};
    }
    if (now.st_ino == tuning->seen.st_ino && now.st_size == tuning->seen.st_size &&
        now.st_mtim.tv_sec == tuning->seen.st_mtim.tv_sec &&
        now.st_mtim.tv_nsec == tuning->seen.st_mtim.tv_nsec) {
        return false;
    }
    tuning->seen = now;
    forget(tuning);

    const char *problem = tuning->path && now.st_mode ? read_file(tuning, registry) : NULL;
    if (problem) {
        log_warning("ignoring %s: %s; `opctl tune` writes a new one", tuning->path, problem);
        forget(tuning);
    }
    return true;
}

/* Returns 0 or an errno. */
static int write_beside(char *temporary, const char *text, size_t size)
{
    char end[END_BYTES + 1];
    int fd = mkostemp(temporary, O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");

    if (!file) {
        int problem = errno;

        if (fd >= 0) {
            (void)close(fd);
        }
        return problem;
    }
    write_end(end, text, size);
    bool written = fwrite(text, 1, size, file) == size && fputs(end, file) >= 0 &&
                   fflush(file) == 0 && fsync(fd) == 0;
    int problem = written ? 0 : errno;
    return fclose(file) == 0 || problem ? problem : errno;
}

opd_status tuning_save(const struct tuning *tuning, const struct registry *registry,
                       opd_error *error)
{
    char temporary[PATH_MAX + 16];
    size_t size;

    if (!tuning->path) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "there is no state folder to keep the result in");
    }
    char *text = render(registry, tuning->verdicts, &size);
    if (!text) {
        return FAIL_NO_MEMORY(error);
    }
    int folder = (int)(strrchr(tuning->path, '/') - tuning->path);
    (void)snprintf(temporary, sizeof temporary, "%.*s", folder, tuning->path);
    (void)mkdir(temporary, 0700); /* if that fails, so does the next step */
    (void)snprintf(temporary, sizeof temporary, "%.*s/.new-XXXXXX", folder, tuning->path);

    int problem = write_beside(temporary, text, size);
    free(text);
    if (problem || rename(temporary, tuning->path) != 0) {
        opd_error_set(error, OPD_UNAVAILABLE, "cannot write %s: %s", tuning->path,
                      strerror(problem ? problem : errno));
        (void)unlink(temporary);
        return OPD_UNAVAILABLE;
    }
    return OPD_OK;
}
