#include "daemon/server/workers/courier.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "daemon/remote/parcel.h"

#define DIGEST_ATTRIBUTE "user.opd.digest"

void courier_init(struct courier *courier, struct trunk *trunk, const char *worker_program,
                  courier_refusal *refuse, void *context)
{
    *courier = (struct courier){
        .trunk = trunk, .worker_program = worker_program, .refuse = refuse, .context = context};
    mailbox_init(&courier->loads, 1);
    mailbox_init(&courier->news, 1);
}

void courier_stop(struct courier *courier)
{
    mailbox_close(&courier->loads);
    mailbox_close(&courier->news);
}

void courier_fini(struct courier *courier)
{
    mailbox_fini(&courier->loads);
    mailbox_fini(&courier->news);
}

static const char *text_of(const struct letter *load, const char *key)
{
    const char *text = unpack_string(letter_field(load, key), load->unpacked.zone);

    return text ? text : "";
}

static int spawn_with_output(pid_t *pid, const char *const *words, int output)
{
    posix_spawn_file_actions_t actions;
    int result = posix_spawn_file_actions_init(&actions);

    if (result == 0) {
        result = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
        result =
            result ? result : posix_spawn(pid, words[0], &actions, NULL, (char **)words, environ);
        (void)posix_spawn_file_actions_destroy(&actions);
    }
    return result;
}

/* Only a model's graph tells which files belong to it, and opd never parses one. The program says
 * why it fails in one short write. */
static opd_status make_snapshot(const struct courier *courier, const struct letter *load,
                                opd_error *error)
{
    const char *words[] = {
        courier->worker_program, "--copy-model", text_of(load, "path"),     "--root",
        text_of(load, "root"),   "--snapshot",   text_of(load, "snapshot"), NULL};
    char cause[sizeof error->message] = "";
    int ends[2];
    int status = 0;
    pid_t pid;

    if (pipe2(ends, O_CLOEXEC) != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot make a pipe: %s", strerror(errno));
    }
    int result = spawn_with_output(&pid, words, ends[1]);
    (void)close(ends[1]);
    if (result == 0) {
        while (poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, TICK_MS) <= 0) {
            if (courier->trunk->cut) {
                (void)kill(pid, SIGKILL);
            }
        }
        (void)!read(ends[0], cause, sizeof cause - 1);
        (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    }
    (void)close(ends[0]);
    if (result != 0) {
        return OPD_FAIL(error, OPD_UNAVAILABLE, "cannot run %s: %s", words[0], strerror(result));
    }
    if (status != 0) {
        return OPD_FAIL(error, OPD_INVALID_ARGUMENT, "%s",
                        cause[0] ? cause : "the process that copies the model's files died");
    }
    return OPD_OK;
}

/* A snapshot never changes, so its digest is noted on it where the file system allows. */
static opd_status find_digest(const struct courier *courier, struct parcel *parcel,
                              opd_error *error)
{
    int file = parcel->count > 0 ? parcel->files[0].descriptor : -1;

    if (fgetxattr(file, DIGEST_ATTRIBUTE, parcel->digest, PARCEL_DIGEST_DIGITS) > 0 &&
        parcel_is_digest(parcel->digest)) {
        return OPD_OK;
    }
    if (parcel_hash(parcel, &courier->trunk->cut, error)) {
        return error->status;
    }
    (void)fsetxattr(file, DIGEST_ATTRIBUTE, parcel->digest, PARCEL_DIGEST_DIGITS, 0);
    return OPD_OK;
}

static bool send_range(struct courier *courier, const struct parcel *parcel, uint64_t offset,
                       uint64_t end)
{
    opd_error error;

    for (; offset < end; offset += TRUNK_CHUNK) {
        struct letter *chunk = letter_new(FRAME_PARCEL, size_min(end - offset, TRUNK_CHUNK));

        if (chunk && parcel_read(parcel, offset, chunk, &error)) {
            log_error("%s", error.message);
            letter_free(chunk);
            return false;
        }
        if (!trunk_send(courier->trunk, chunk)) {
            return false;
        }
    }
    return true;
}

static opd_status deliver(struct courier *courier, const struct parcel *parcel, opd_error *error)
{
    uint64_t offset = 0;
    struct pack offer;

    message_begin(&offer, "offer");
    parcel_pack(parcel, &offer);
    for (bool going = trunk_send_pack(courier->trunk, &offer); going;) {
        struct letter *news = mailbox_take(&courier->news, true);

        if (news && letter_is(news, "stored")) {
            opd_status status = letter_failure(news, error);

            letter_free(news);
            return status;
        }
        int64_t bytes = news ? letter_count(news, "bytes") : -1;
        letter_free(news);
        going = bytes > 0 && (uint64_t)bytes <= parcel->size - offset &&
                send_range(courier, parcel, offset, offset + (uint64_t)bytes);
        offset += (uint64_t)bytes;
    }
    trunk_cut(courier->trunk);
    return OPD_FAIL(error, OPD_UNAVAILABLE, "the transfer broke off");
}

static opd_status supply(struct courier *courier, const struct letter *load, opd_error *error)
{
    const char *snapshot = text_of(load, "snapshot");
    struct parcel parcel = {0};
    bool failed = (access(snapshot, F_OK) != 0 && make_snapshot(courier, load, error)) ||
                  parcel_open(&parcel, snapshot, error) || find_digest(courier, &parcel, error) ||
                  deliver(courier, &parcel, error);

    parcel_fini(&parcel);
    return failed ? error->status : OPD_OK;
}

static void refuse(struct courier *courier, const struct letter *load, opd_error *error)
{
    struct pack pack;

    message_begin(&pack, NULL);
    pack_int(&pack, "id", letter_count(load, "id"));
    message_put_failure(&pack, error);
    pack_end(&pack);

    struct letter *answer = letter_from_pack(&pack);
    if (letter_parse(answer, error)) {
        letter_free(answer);
        trunk_cut(courier->trunk);
    } else {
        courier->refuse(courier->context, answer);
    }
}

void *courier_run(void *argument)
{
    struct courier *courier = argument;
    opd_error error;

    for (struct letter *load; (load = mailbox_take(&courier->loads, true));) {
        if (!supply(courier, load, &error)) {
            (void)trunk_send(courier->trunk, load);
            continue;
        }
        /* A lost link is not the model's fault. */
        if (!courier->trunk->cut) {
            refuse(courier, load, &error);
        }
        letter_free(load);
    }
    return NULL;
}
