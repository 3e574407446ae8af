/* The contract between opd and opd-worker. It is no public interface, but the two may come from
 * different releases if the worker is remote. So raise CHANNEL_VERSION with any change, here or in
 * daemon/remote/trunk.h, that the last release would misread.
 *
 * opd starts
 *
 *     opd-worker --listen URL --id N [--threads N] [--plugins DIR]... [--state-dir DIR]
 *                [--log-level LEVEL] [--cpu-mask FEATURES] [--max-request-bytes N]
 *                [--device NAME:N] [--skip-plugin PATH=REASON]...
 *
 * with the descriptors below, follows its start on the lifeline (daemon/base/progress.h), and then
 * dials URL with nng's PAIR0 protocol, which never resends. Each message is a msgpack map. opd's
 * carry `type` and `id`, and get one answer with the same `id`, in any order: {id, code, message}
 * for a failure, where `code` is a status name, or else `id` and the keys shown. Loads run beside
 * jobs; jobs run in order.
 *
 * A job may also come on the job socket, and is then answered there. That is how opd sends them to
 * its own workers: through nng's threads, a message and its answer take about 0.2 ms.
 *
 * A worker that has lost its device adds `lost`: true to its answer, whatever the message was, and
 * then exits with CHANNEL_EXIT_DEVICE_LOST. The items that it could not finish have the status
 * OPD_WORKER_CRASHED, and opd treats them as if the worker had died.
 *
 * hello {} -> {device, device_index, device_name, threads, cpu_features: [name], ops: bin}
 *     `device` is "cpu" or the NAME of --device. `ops` is a whole list_ops reply.
 *
 * load {model, name, version, path, root, snapshot, settings} -> {interface}
 *     `model` is opd's number for this load, never reused. If the folder `snapshot` exists, the
 *     worker loads from it. If not, it first creates it, atomically, from the file `path` and its
 *     external data, which must lie beside that file or under `root`. opd removes the folder when
 *     it is done with the model. It also removes a dead worker's draft, `snapshot`.XXXXXX. The
 *     answer comes once the model is warm. `settings` is a map, as settings_pack() writes it,
 *     which holds the labels themselves; `interface` gives them back.
 *
 * unload {model} -> {}
 *     opd sends it when none of the model's jobs is unanswered.
 *
 * job {model, max_batch, progress_ns, items: [[request_offset, request_size, reply_offset,
 *     reply_capacity, queue_us]]} -> {compute_us, runs, items: [[status, reply_size, samples,
 *     conversions, conversion_bytes]]}
 *     An item is a client's own infer, explain, tune or run_op message, which lies in the request
 *     memory. The worker writes the client's whole reply, success or failure, into the reply
 *     memory; its `status` is an opd_status. There are several items only if requests_merge() holds
 *     for them, and `model` is 0 for run_op. A reply_size above reply_capacity means that there is
 *     no reply yet: opd sends the item again with that much room, or refuses the request.
 *
 * progress {id}, from the worker, with its `type`
 *     That job has ended one run and begins another. It is sent only if the job has `progress_ns`,
 *     and no more often than that. It goes through nng, and so may come after the job's answer. */
#ifndef PROTO_CHANNEL_H
#define PROTO_CHANNEL_H

enum {
    CHANNEL_EXIT_DEVICE_LOST = 3
};

enum {
    CHANNEL_FD_REQUESTS = 3, /* shared memory of sealed size, which the worker can only read */
    CHANNEL_FD_REPLIES = 4,  /* shared memory of sealed size */
    CHANNEL_FD_LIFELINE = 5, /* a stream socket; the worker exits when opd's end closes */
    CHANNEL_FD_JOBS = 6,     /* a SOCK_SEQPACKET socket, with one message in each packet */
};

enum {
    CHANNEL_VERSION = 1,
    CHANNEL_MAX_MESSAGE = 16 << 20,
    CHANNEL_MAX_PACKET = 64 << 10,     /* holds the largest job, or its answer */
    CHANNEL_MAX_ITEMS = 1 << 20,       /* msgpack items in one message */
    CHANNEL_MIN_REPLY_CAPACITY = 8192, /* any failure fits */
};

#endif
