#include "daemon/check/device_run.h"

#include "daemon/engine/graph/kernel_call.h"

static void point(const struct device_copy *copy, void *data)
{
    *copy->data = data;
    if (copy->alias) {
        *copy->alias = data;
    }
}

static opd_status upload(const opd_host *host, struct device_copy *copy, opd_error *error)
{
    const struct guarded_buffer *buffer = copy->buffer;
    size_t lead = (size_t)((unsigned char *)*copy->data - buffer->start);
    void *memory = NULL;
    opd_status status = host->driver->allocate(
        host, OPD_MEMORY_DEVICE, buffer->bytes + OPD_DEVICE_ALIGNMENT, &memory, error);

    if (status) {
        return status;
    }
    copy->memory = memory;
    copy->start = copy->memory + (copy->alignment - lead) % OPD_DEVICE_ALIGNMENT;
    copy->host_data = *copy->data;
    point(copy, copy->start + lead);
    return host->driver->upload(host, NULL, copy->start, buffer->start, buffer->bytes, error);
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

opd_status device_run(opd_call *call, struct device_copy *copies, size_t count, bool recorded,
                      opd_error *error)
{
    const opd_host *host = call->host;
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < count; i++) {
        status = upload(host, &copies[i], error);
    }
    status = status ? status : run_and_wait(call, recorded, error);
    for (const struct device_copy *one = copies; one < copies + count && one->memory; one++) {
        if (!status) {
            status = host->driver->download(host, NULL, one->buffer->start, one->start,
                                            one->buffer->bytes, error);
        }
        host->driver->free(host, OPD_MEMORY_DEVICE, one->memory);
        point(one, one->host_data);
    }
    return status;
}
