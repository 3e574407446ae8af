#include "daemon/engine/runtime/device_state.h"

#include "daemon/base/log.h"
#include "daemon/base/size.h"
#include "proto/util/text.h"

opd_status device_state_init(struct device_state *state, const struct device *device,
                             opd_error *error)
{
    state->device = device;
    state->host_arena.kind = OPD_MEMORY_PINNED;

    opd_status status = DRIVE(device, stream_new, &state->work, error);

    status = status ? status : DRIVE(device, stream_new, &state->uploads, error);
    for (size_t i = 0; !status && i < COUNT_OF(state->timers); i++) {
        status = DRIVE(device, event_new, &state->timers[i], error);
    }
    for (struct staging *staging = state->stagings;
         !status && staging < state->stagings + STAGING_COUNT; staging++) {
        staging->inputs.kind = staging->outputs.kind = OPD_MEMORY_PINNED;
        status = DRIVE(device, event_new, &staging->uploaded, error);
        status = status ? status : DRIVE(device, event_new, &staging->done, error);
    }
    return status;
}

static void free_buffer(const struct device *device, struct device_buffer *buffer)
{
    if (buffer->data) {
        DRIVE(device, free, buffer->kind, buffer->data);
    }
    buffer->data = NULL;
    buffer->bytes = 0;
}

static void trim_buffers(struct device_state *state, size_t keep_bytes, bool all)
{
    for (struct staging *staging = state->stagings; staging < state->stagings + STAGING_COUNT;
         staging++) {
        struct device_buffer *buffers[] = {&state->arena, &state->host_arena, &staging->inputs,
                                           &staging->device_inputs, &staging->outputs};

        for (size_t i = 0; i < COUNT_OF(buffers); i++) {
            if (all || buffers[i]->bytes > size_max(keep_bytes, buffers[i]->reserved)) {
                free_buffer(state->device, buffers[i]);
            }
        }
    }
}

void device_state_trim(struct device_state *state, size_t keep_bytes)
{
    if (pthread_mutex_trylock(&state->lock) == 0) {
        if (!state->stagings[0].busy && !state->stagings[1].busy) {
            trim_buffers(state, keep_bytes, false);
        }
        (void)pthread_mutex_unlock(&state->lock);
    }
}

static void free_event(const struct device *device, void *event)
{
    if (event) {
        DRIVE(device, event_free, event);
    }
}

void device_state_fini(struct device_state *state)
{
    const struct device *device = state->device;

    trim_buffers(state, 0, true);
    for (struct staging *staging = state->stagings; staging < state->stagings + STAGING_COUNT;
         staging++) {
        free_event(device, staging->uploaded);
        free_event(device, staging->done);
    }
    free_event(device, state->timers[0]);
    free_event(device, state->timers[1]);
    if (state->uploads) {
        DRIVE(device, stream_free, state->uploads);
    }
    if (state->work) {
        DRIVE(device, stream_free, state->work);
    }
}

opd_status device_state_wait(struct device_state *state, opd_error *error)
{
    if (!state->queued) {
        return OPD_OK;
    }
    state->queued = false;
    return DRIVE(state->device, stream_finish, state->work, error);
}

static opd_status grow(struct device_state *state, struct device_buffer *buffer, size_t bytes,
                       opd_error *error)
{
    void *data = NULL;

    if (buffer->data && buffer->bytes >= bytes) {
        return OPD_OK;
    }
    opd_status status = device_state_wait(state, error);
    if (status) {
        return status;
    }
    free_buffer(state->device, buffer);
    bytes = size_max(bytes, buffer->reserved);
    status =
        DRIVE(state->device, allocate, buffer->kind, size_add(bytes, OPD_PADDING), &data, error);
    if (!status) {
        buffer->data = data;
        buffer->bytes = bytes;
        buffer->serial++;
    }
    return status;
}

static opd_status grow_all(struct device_state *state, struct staging *staging,
                           const struct footprint *bytes, bool reserve, opd_error *error)
{
    struct device_buffer *buffers[] = {&state->arena, &state->host_arena, &staging->inputs,
                                       &staging->device_inputs, &staging->outputs};
    size_t sizes[] = {bytes->device, bytes->host, bytes->inputs, bytes->inputs, bytes->outputs};
    opd_status status = OPD_OK;

    for (size_t i = 0; !status && i < COUNT_OF(buffers); i++) {
        status = grow(state, buffers[i], sizes[i], error);
    }
    for (size_t i = 0; !status && reserve && i < COUNT_OF(buffers); i++) {
        buffers[i]->reserved = size_max(buffers[i]->reserved, sizes[i]);
    }
    return status;
}

opd_status device_state_enter(struct device_state *state, const struct footprint *bytes,
                              struct staging **staging, opd_error *error)
{
    (void)pthread_mutex_lock(&state->lock);
    *staging = &state->stagings[state->stagings[0].busy];
    opd_status status =
        (*staging)->busy
            ? OPD_FAIL(error, OPD_INTERNAL, "more than %d runs are under way", STAGING_COUNT)
            : grow_all(state, *staging, bytes, false, error);
    if (status) {
        (void)pthread_mutex_unlock(&state->lock);
        return error->status = status;
    }
    (*staging)->busy = true;
    return OPD_OK;
}

void device_state_leave(struct device_state *state, struct staging *staging, bool unfinished)
{
    opd_error ignored;

    if (unfinished) {
        (void)DRIVE(state->device, stream_finish, state->uploads, &ignored);
        (void)DRIVE(state->device, stream_finish, state->work, &ignored);
    }
    staging->busy = false;
    (void)pthread_mutex_unlock(&state->lock);
}

opd_status device_state_reserve(struct device_state *state, const struct footprint *bytes,
                                opd_error *error)
{
    opd_status status = OPD_OK;

    (void)pthread_mutex_lock(&state->lock);
    for (size_t i = 0; !status && i < STAGING_COUNT; i++) {
        status = grow_all(state, &state->stagings[i], bytes, true, error);
    }
    (void)pthread_mutex_unlock(&state->lock);
    return status;
}

opd_status device_state_check(struct device_state *state, opd_status status, opd_error *error)
{
    const struct device *device = state->device;

    if (!status || !device) {
        return status;
    }
    error->status = status;
    if (!device->driver->is_lost(device->host)) {
        return status;
    }
    state->lost = true;
    error->status = OPD_WORKER_CRASHED;
    (void)error_prefix(error, "the worker has lost its %s device: ", device->name);
    log_error("%s", error->message);
    return OPD_WORKER_CRASHED;
}
