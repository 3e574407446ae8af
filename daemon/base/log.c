#include "daemon/base/log.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#include "proto/util/text.h"

static const char *const level_names[] = {"error", "warning", "info", "debug"};
static const int priorities[] = {LOG_ERR, LOG_WARNING, LOG_INFO, LOG_DEBUG};

static const char *program = "opd";
static opd_log_level threshold = OPD_LOG_INFO;
static bool to_journal;

/* The variable is inherited by processes whose output goes elsewhere, so it names the stream. */
static bool is_journal(int descriptor)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    char own[48];

    if (!stream || fstat(descriptor, &file) != 0) {
        return false;
    }
    (void)snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, own) == 0;
}

void log_init(const char *name, opd_log_level level)
{
    program = name;
    threshold = level;
    to_journal = is_journal(STDERR_FILENO);
}

const char *log_level_name(opd_log_level level)
{
    return level_names[level];
}

bool log_level_from_name(const char *name, opd_log_level *level)
{
    for (opd_log_level known = OPD_LOG_ERROR; known <= OPD_LOG_DEBUG; known++) {
        if (strcasecmp(name, level_names[known]) == 0) {
            *level = known;
            return true;
        }
    }
    return false;
}

bool log_enabled(opd_log_level level)
{
    return (unsigned)level <= (unsigned)threshold;
}

void log_write(opd_log_level level, const char *format, ...)
{
    char raw[3072];
    char escaped[3968]; /* with its prefix under PIPE_BUF, so processes' lines never interleave */
    va_list arguments;

    if (!log_enabled(level)) {
        return;
    }
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    text_escape(escaped, sizeof escaped, raw, strlen(raw));
    if (to_journal) {
        (void)fprintf(stderr, "<%d>%s: %s\n", priorities[level], program, escaped);
    } else {
        (void)fprintf(stderr, "%s: %s: %s\n", program, level_names[level], escaped);
    }
}
