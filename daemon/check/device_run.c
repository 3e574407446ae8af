#include "daemon/trial/mirror.h"

#include "daemon/engine/call.h"

static void point(const struct mirror *mirror, void *data)
{
    *mirror->data = data;
    if (mirror->alias) {
        *mirror->alias = data;
    }
}

static opd_status send_over(const opd_host *host, struct mirror *mirror, opd_error *error)
{
    const struct buffer *buffer = mirror->buffer;
    size_t lead = (size_t)((unsigned char *)*mirror->data - buffer->start);
    void *memory = NULL;
    opd_status status = host->driver->allocate(
        host, OPD_MEMORY_DEVICE, buffer->bytes + OPD_DEVICE_ALIGNMENT, &memory, error);

    if (status) {
        return status;
    }
    mirror->memory = memory;
    mirror->start = mirror->memory + (mirror->alignment - lead) % OPD_DEVICE_ALIGNMENT;
    mirror->host_data = *mirror->data;
    point(mirror, mirror->start + lead);
    return host->driver->upload(host, NULL, mirror->start, buffer->start, buffer->bytes, error);
}

static opd_status record(const opd_call *call, void **recording, opd_error *error)
{
    const opd_host *host = call->host;
    opd_error later;
    opd_status status = host->driver->record_begin(host, call->stream, error);

    if (status) {
        return status;
    }
    status = call_run(call, error);
    opd_status ended =
        host->driver->record_end(host, call->stream, recording, status ? &later : error);
    *recording = ended ? NULL : *recording;
    return status ? status : ended;
}

static opd_status run_and_wait(opd_call *call, bool recorded, opd_error *error)
{
    const opd_host *host = call->host;
    const opd_driver *driver = host->driver;
    void *recording = NULL;
    opd_error later;
    opd_status status = driver->stream_new(host, &call->stream, error);

    if (status) {
        return status;
    }
    status = recorded && driver->replay ? record(call, &recording, error) : call_run(call, error);
    if (!status && recording) {
        status = driver->replay(host, call->stream, recording, error);
    }
    opd_status finished = driver->stream_finish(host, call->stream, status ? &later : error);
    if (recording) {
        driver->recording_free(host, recording);
    }
    driver->stream_free(host, call->stream);
    call->stream = NULL;
    return status ? status : finished;
}

opd_status mirror_run(opd_call *call, struct mirror *mirrors, size_t count, bool recorded,
                      opd_error *error)
{
    const opd_host *host = call->host;
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < count; i++) {
        status = send_over(host, &mirrors[i], error);
    }
    status = status ? status : run_and_wait(call, recorded, error);
    for (const struct mirror *one = mirrors; one < mirrors + count && one->memory; one++) {
        if (!status) {
            status = host->driver->download(host, NULL, one->buffer->start, one->start,
                                            one->buffer->bytes, error);
        }
        host->driver->free(host, OPD_MEMORY_DEVICE, one->memory);
        point(one, one->host_data);
    }
    return status;
}
