#include "daemon/link/model_upload.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "daemon/base/size.h"
#include "daemon/link/manifest.h"
#include "proto/util/installed.h"

#define DIGEST_ATTRIBUTE "user.opd.digest"

struct model_upload {
    const struct model_upload_events *events;
    void *context;
    struct pair *pair;
    uv_loop_t *loop;
    struct link_message load;
    const char *snapshot;
    bool busy; /* with the process, or on a thread of the pool */
    atomic_bool closed;
    opd_error error;

    uv_process_t copier;
    int copier_output;
    uv_work_t work;
    struct manifest manifest;
    uint64_t offset; /* of the next part */
    size_t part_size;
    char *part;
    char load_bytes[];
};

static void upload_free(struct model_upload *upload)
{
    message_fini(&upload->load);
    manifest_fini(&upload->manifest);
    free(upload->part);
    free(upload);
}

void model_upload_close(struct model_upload *upload)
{
    if (upload && !upload->busy) {
        upload_free(upload);
    } else if (upload) {
        upload->closed = true;
        if (uv_is_active((uv_handle_t *)&upload->copier)) {
            (void)uv_process_kill(&upload->copier, SIGKILL);
        }
    }
}

/* False if it was closed meanwhile, and is now gone. */
static bool end_work(struct model_upload *upload)
{
    upload->busy = false;
    if (upload->closed) {
        upload_free(upload);
        return false;
    }
    return true;
}

static void read_part(uv_work_t *work)
{
    struct model_upload *upload = work->data;

    if (!upload->part) {
        upload->part = malloc(size_min(LINK_WINDOW, upload->manifest.size));
    }
    if (!upload->part) {
        opd_error_set(&upload->error, OPD_OVERLOADED, "out of memory");
    } else if (!manifest_transfer(&upload->manifest, upload->offset, upload->part,
                                  upload->part_size, false, &upload->error)) {
        upload->offset += upload->part_size;
    }
}

static void on_part_read(uv_work_t *work, int status)
{
    struct model_upload *upload = work->data;

    (void)status;
    if (!end_work(upload)) {
        return;
    }
    if (upload->error.status) {
        pair_fail(upload->pair, upload->error.status, "%s", upload->error.message);
    } else {
        upload->events->part(upload->context, message_count(&upload->load, "id"),
                             (struct bytes){(const uint8_t *)upload->part, upload->part_size});
    }
}

bool model_upload_read(struct model_upload *upload, int64_t size)
{
    if (upload->busy || size <= 0 || size > LINK_WINDOW ||
        (uint64_t)size > upload->manifest.size - upload->offset) {
        return false;
    }
    upload->part_size = (size_t)size;
    upload->busy = true;
    (void)uv_queue_work(upload->loop, &upload->work, read_part, on_part_read);
    return true;
}

/* A snapshot never changes, so its digest is noted on it where the file system allows. */
static void describe_snapshot(uv_work_t *work)
{
    struct model_upload *upload = work->data;
    struct manifest *manifest = &upload->manifest;

    if (upload->error.status || manifest_open(manifest, upload->snapshot, &upload->error)) {
        return;
    }
    int file = manifest->count > 0 ? manifest->files[0].descriptor : -1;
    bool noted = fgetxattr(file, DIGEST_ATTRIBUTE, manifest->digest, MANIFEST_DIGEST_DIGITS) > 0 &&
                 manifest_is_digest(manifest->digest);
    if (!noted && !manifest_hash(manifest, &upload->closed, &upload->error)) {
        (void)fsetxattr(file, DIGEST_ATTRIBUTE, manifest->digest, MANIFEST_DIGEST_DIGITS, 0);
    }
}

static void on_described(uv_work_t *work, int status)
{
    struct model_upload *upload = work->data;
    int64_t id = message_count(&upload->load, "id");
    struct pack offer;

    (void)status;
    if (!end_work(upload)) {
        return;
    }
    if (upload->error.status) {
        upload->events->failure(upload->context, id, &upload->error);
        return;
    }
    message_begin(&offer, "offer", id);
    manifest_pack(&upload->manifest, &offer);
    pack_raw(&offer, "load", upload->load.data, upload->load.size);
    pack_end(&offer);
    pair_send(upload->pair, &offer);
}

/* An earlier failure takes this way too, so that it is reported from the loop. */
static void describe(struct model_upload *upload)
{
    (void)uv_queue_work(upload->loop, &upload->work, describe_snapshot, on_described);
}

static void on_copier_closed(uv_handle_t *handle)
{
    struct model_upload *upload = handle->data;

    (void)close(upload->copier_output);
    describe(upload);
}

/* The program says why it fails in one short write, and exits with the status. */
static void on_copier_exit(uv_process_t *copier, int64_t exit_status, int signal)
{
    struct model_upload *upload = copier->data;
    char cause[sizeof upload->error.message] = "";

    if (exit_status != 0 || signal != 0) {
        bool told = read(upload->copier_output, cause, sizeof cause - 1) > 0;
        bool has_status = told && exit_status > 0 && exit_status <= OPD_INTERNAL;

        opd_error_set(&upload->error, has_status ? (opd_status)exit_status : OPD_INVALID_ARGUMENT,
                      "%s", told ? cause : "the process that copies the model's files died");
    }
    uv_close((uv_handle_t *)copier, on_copier_closed);
}

static const char *text_of(const struct model_upload *upload, const char *key)
{
    const char *text = message_text(&upload->load, key);

    return text ? text : "";
}

static void make_snapshot(struct model_upload *upload)
{
    char program[PATH_MAX];
    const char *words[] = {program,
                           "--copy-model",
                           text_of(upload, "path"),
                           "--root",
                           text_of(upload, "root"),
                           "--snapshot",
                           upload->snapshot,
                           NULL};
    int ends[2];

    installed_path(INSTALLED_CHECK, program, sizeof program);
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) {
        opd_error_set(&upload->error, OPD_UNAVAILABLE, "cannot make a pipe: %s", strerror(errno));
        describe(upload);
        return;
    }
    uv_stdio_container_t descriptors[] = {
        [STDIN_FILENO] = {UV_IGNORE, {0}},
        [STDOUT_FILENO] = {UV_INHERIT_FD, {.fd = ends[1]}},
        [STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}},
    };
    uv_process_options_t options = {.exit_cb = on_copier_exit,
                                    .file = program,
                                    .args = (char **)words,
                                    .stdio = descriptors,
                                    .stdio_count = COUNT_OF(descriptors)};
    int result = uv_spawn(upload->loop, &upload->copier, &options);
    upload->copier.data = upload;
    upload->copier_output = ends[0];
    (void)close(ends[1]);
    if (result != 0) {
        opd_error_set(&upload->error, OPD_UNAVAILABLE, "cannot run %s: %s", program,
                      uv_strerror(result));
        uv_close((uv_handle_t *)&upload->copier, on_copier_closed);
    }
}

struct model_upload *model_upload_start(uv_loop_t *loop, struct pair *pair,
                                        const struct link_message *load,
                                        const struct model_upload_events *events, void *context)
{
    struct model_upload *upload = malloc(sizeof *upload + load->size);

    if (!upload) {
        return NULL;
    }
    *upload = (struct model_upload){.events = events,
                                    .context = context,
                                    .pair = pair,
                                    .loop = loop,
                                    .busy = true,
                                    .work.data = upload};
    memcpy(upload->load_bytes, load->data, load->size);
    if (message_parse(&upload->load, upload->load_bytes, load->size, &upload->error)) {
        upload_free(upload);
        return NULL;
    }
    upload->snapshot = text_of(upload, "snapshot");
    if (access(upload->snapshot, F_OK) == 0) {
        describe(upload);
    } else {
        make_snapshot(upload);
    }
    return upload;
}
