/* libopd, the C client of the opd daemon.
 *
 * Build a request, pass it to opd_client_call() or opd_client_submit(), and read the reply. Each
 * `new` has a `free`, which takes NULL. Any opd_error pointer may be NULL. A client may be shared
 * by threads, whose calls travel together on one connection. After fork() the child makes clients
 * of its own, and must neither use nor free its parent's. */
#ifndef OPD_CLIENT_H
#define OPD_CLIENT_H

#include <opd/tensor.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OPD_MAX_RETRIES 2

typedef struct opd_client opd_client;
typedef struct opd_request opd_request;
typedef struct opd_reply opd_reply;
typedef struct opd_item opd_item;

/* The library's version, such as "1.2.3". */
OPD_EXPORT const char *opd_version(void);

/* ---- Clients ---- */

/* `url` is ipc://PATH or tcp://HOST:PORT. NULL means $OPD_URL, or else the socket on which this
 * user's daemon listens by default, or else the system service's. The token is $OPD_TOKEN. Nothing
 * connects until the first call, and a connection that is lost is made again when a call needs it.
 */
OPD_EXPORT opd_status opd_client_new(opd_client **client, const char *url, opd_error *error);

/* Runs the callbacks that are pending, with OPD_UNAVAILABLE for calls that have not ended. No other
 * thread may be using the client, and a callback may not free it. */
OPD_EXPORT void opd_client_free(opd_client *client);

OPD_EXPORT const char *opd_client_url(const opd_client *client);
OPD_EXPORT bool opd_client_is_connected(const opd_client *client);

/* Limits each later call, connecting and retries included. 0 or less: no limit. The default is five
 * minutes. A call that runs out of time is cancelled in the daemon too. */
OPD_EXPORT void opd_client_set_timeout(opd_client *client, int64_t milliseconds);

/* How often a later call is sent again, on a new connection, after OPD_UNAVAILABLE. The default,
 * and the most, is OPD_MAX_RETRIES. With 0 a request is sent at most once. */
OPD_EXPORT void opd_client_set_retries(opd_client *client, int retries);

/* Copies the token, which goes with each later request that has no `token`. NULL or "": none. */
OPD_EXPORT opd_status opd_client_set_token(opd_client *client, const char *token, opd_error *error);

/* Connects if need be, sends the request, and waits. On success *reply is the caller's to free; on
 * failure it is NULL. A refusal has the daemon's status and message. A daemon that cannot be
 * reached, or is lost, gives OPD_UNAVAILABLE, and the time limit OPD_DEADLINE_EXCEEDED. */
OPD_EXPORT opd_status opd_client_call(opd_client *client, const opd_request *request,
                                      opd_reply **reply, opd_error *error);

/* ---- Asynchronous calls ----
 *
 * Any number may be in flight, beside blocking ones, and they end in any order. The client has no
 * thread: calls move on while the program is in opd_client_dispatch() or opd_client_call(). */

/* Gets a reply, which it must free, or else an error, which holds until it returns. It may call any
 * function of the client but opd_client_free(). */
typedef void opd_callback(void *context, opd_reply *reply, const opd_error *error);

/* Starts a call, and never blocks. The request and its tensors are free for reuse on return. On
 * success the callback will run exactly once, with the result that opd_client_call() would give,
 * unless the call is cancelled. Only a bad request or a lack of memory fails here. `id` may be
 * NULL; *id is never 0. */
OPD_EXPORT opd_status opd_client_submit(opd_client *client, const opd_request *request,
                                        opd_callback *callback, void *context, uint64_t *id,
                                        opd_error *error);

/* Sends, receives, and runs the callbacks that are due on this thread; returns how many. If calls
 * are pending and none is due, it waits up to `timeout_ms` for one: 0 not at all, -1 for ever. */
OPD_EXPORT size_t opd_client_dispatch(opd_client *client, int timeout_ms);

/* For an event loop: readable (level-triggered) whenever opd_client_dispatch(client, 0) has work,
 * time limits and retries included. It is the same for the client's life. Only poll it. */
OPD_EXPORT int opd_client_fd(const opd_client *client);

/* The submitted calls whose callback has yet to start. */
OPD_EXPORT size_t opd_client_pending(const opd_client *client);

/* True if the call was pending: its callback will then never run, and the daemon is told to stop
 * its work. */
OPD_EXPORT bool opd_client_cancel(opd_client *client, uint64_t id);

/* ---- Requests ----
 *
 * The functions that build a request report nothing: the call returns the first failure,
 * and takes the NULL that opd_request_new() gives when memory is short.
 *
 * Text, regions and an opd_tensor's own fields are copied. A tensor's elements and `bytes` are
 * borrowed, and read by each call, so one request can serve every frame that passes through a
 * buffer. */

OPD_EXPORT opd_request *opd_request_new(const char *method);
OPD_EXPORT void opd_request_free(opd_request *request);

/* Adds to the request's `inputs`. For run_op `name` is NULL, and a NULL tensor is an absent input.
 * For detect, segment, embed and render it may be NULL, which means the model's picture.
 *
 * A tensor goes as it lies, with its strides, and is never reordered. Gaps are closed, so a crop
 * does not send its parent. For explain, `data` is not read and may be NULL. */
OPD_EXPORT void opd_request_add_input(opd_request *request, const char *name,
                                      const opd_tensor *tensor);

/* A part of a picture, in its pixels, from the top left corner. */
typedef struct opd_rect {
    int64_t x;
    int64_t y;
    int64_t width;
    int64_t height;
} opd_rect;

/* Inputs for a model that has preprocessing. Each region gives one sample; with NULL for `regions`
 * the whole picture does. An image is the bytes of a JPEG, PNG or WebP file. Pixels are a uint8
 * tensor in logical order N,C,H,W with any strides, whose `color` is "rgb", "bgr" or "gray". */
OPD_EXPORT void opd_request_add_image(opd_request *request, const char *name, const void *bytes,
                                      size_t size, const opd_rect *regions, size_t region_count);
OPD_EXPORT void opd_request_add_pixels(opd_request *request, const char *name,
                                       const opd_tensor *pixels, const char *color,
                                       const opd_rect *regions, size_t region_count);

/* A video decoder's frame of 8-bit luma, with chroma at half its width and height, rounded up. It
 * has the planes Y, U and V for I420, or Y and UV and then NULL for NV12. Strides are in bytes. */
typedef struct opd_frame {
    int64_t width;
    int64_t height;
    const uint8_t *planes[3];
    int64_t strides[3];
    bool bt709;      /* or else BT.601 */
    bool full_range; /* or else luma goes from 16 to 235 */
} opd_frame;

/* As for an image. The planes are sent without their padding. */
OPD_EXPORT void opd_request_add_frame(opd_request *request, const char *name,
                                      const opd_frame *frame, const opd_rect *regions,
                                      size_t region_count);

/* Each of these adds one item to the innermost open map, under `key`, or to the innermost open
 * list, where `key` is NULL. The request itself is a map. NULL text or a NULL tensor is nil. */
OPD_EXPORT void opd_request_add_bool(opd_request *request, const char *key, bool value);
OPD_EXPORT void opd_request_add_int(opd_request *request, const char *key, int64_t value);
OPD_EXPORT void opd_request_add_double(opd_request *request, const char *key, double value);
OPD_EXPORT void opd_request_add_string(opd_request *request, const char *key, const char *text);
OPD_EXPORT void opd_request_add_bytes(opd_request *request, const char *key, const void *bytes,
                                      size_t size);
OPD_EXPORT void opd_request_add_tensor(opd_request *request, const char *key,
                                       const opd_tensor *tensor);
OPD_EXPORT void opd_request_begin_map(opd_request *request, const char *key);
OPD_EXPORT void opd_request_begin_list(opd_request *request, const char *key);
OPD_EXPORT void opd_request_end(opd_request *request);

/* ---- Replies ----
 *
 * A reply never changes, and owns all that these functions return. It may outlive its client. */

/* Reads a reply that came some other way, with the results of opd_client_call(). */
OPD_EXPORT opd_status opd_reply_new(opd_reply **reply, const void *message, size_t size,
                                    opd_error *error);
OPD_EXPORT void opd_reply_free(opd_reply *reply);

/* The outputs of infer and run_op: dense, with their format set, and aligned to 64 bytes. The
 * result is NULL where there is no such output; those of run_op have no names. */
OPD_EXPORT size_t opd_reply_output_count(const opd_reply *reply);
OPD_EXPORT const opd_tensor *opd_reply_output(const opd_reply *reply, size_t index);
OPD_EXPORT const char *opd_reply_output_name(const opd_reply *reply, size_t index);
OPD_EXPORT const opd_tensor *opd_reply_find_output(const opd_reply *reply, const char *name);

/* The samples that a reply of detect, segment, embed or render has results for. */
OPD_EXPORT size_t opd_reply_sample_count(const opd_reply *reply);

typedef struct opd_detection {
    int64_t index;
    const char *label; /* NULL if the model has none for the class */
    double score;
    double box[4];        /* x1, y1, x2, y2, in the picture's own pixels */
    const opd_item *item; /* the whole entry, with any `mask`, `keypoints` and `oriented_box` */
} opd_detection;

/* A sample's detections, best first. The second function is false if there is no such one. */
OPD_EXPORT size_t opd_reply_detection_count(const opd_reply *reply, size_t sample);
OPD_EXPORT bool opd_reply_detection(const opd_reply *reply, size_t sample, size_t index,
                                    opd_detection *detection);

/* A sample's class map, embedding or picture, contiguous and aligned. False if it has none. */
OPD_EXPORT bool opd_reply_result(const opd_reply *reply, size_t sample, opd_tensor *tensor);

/* What a pipeline's step made of a detection, or NULL if the step did not take it. That is a list
 * of detections or of classes, a tensor, or a map from a model's outputs to tensors. */
OPD_EXPORT const opd_item *opd_detection_result(const opd_detection *detection, const char *step);

/* These read an item of such a list, and a tensor, as opd_reply_detection() and opd_reply_result()
 * do. A class has no box. */
OPD_EXPORT bool opd_item_detection(const opd_item *item, opd_detection *detection);
OPD_EXPORT bool opd_item_tensor(const opd_item *item, opd_tensor *tensor);

/* The whole reply, which is a map. */
OPD_EXPORT const opd_item *opd_reply_root(const opd_reply *reply);

/* ---- Items of a reply ----
 *
 * Every function takes NULL, which reads as nil, so look-ups can be nested. An item of the wrong
 * kind gives NULL, 0 or the fallback. */

typedef enum opd_item_kind {
    OPD_ITEM_NIL,
    OPD_ITEM_BOOL,
    OPD_ITEM_INT,
    OPD_ITEM_DOUBLE,
    OPD_ITEM_STRING,
    OPD_ITEM_BYTES,
    OPD_ITEM_LIST,
    OPD_ITEM_MAP,
} opd_item_kind;

OPD_EXPORT opd_item_kind opd_item_kind_of(const opd_item *item);

/* Lists and maps. opd_item_find() gives NULL for a key that is absent or nil. */
OPD_EXPORT size_t opd_item_count(const opd_item *item);
OPD_EXPORT const opd_item *opd_item_at(const opd_item *item, size_t index);
OPD_EXPORT const char *opd_item_key(const opd_item *map, size_t index);
OPD_EXPORT const opd_item *opd_item_find(const opd_item *map, const char *key);

/* An integer also reads as a double. */
OPD_EXPORT bool opd_item_bool(const opd_item *item, bool fallback);
OPD_EXPORT int64_t opd_item_int(const opd_item *item, int64_t fallback);
OPD_EXPORT double opd_item_double(const opd_item *item, double fallback);
OPD_EXPORT const char *opd_item_string(const opd_item *item, const char *fallback);
OPD_EXPORT const void *opd_item_bytes(const opd_item *item, size_t *size);

#ifdef __cplusplus
}
#endif

#endif
