/* The terminal, taken over for a live view. It is given back on close, and on any signal that ends
 * or stops the program. */
#ifndef OPCTL_OUTPUT_SCREEN_H
#define OPCTL_OUTPUT_SCREEN_H

#include <stdbool.h>
#include <stdint.h>

enum screen_event {
    SCREEN_TIME_IS_UP,
    SCREEN_REDRAW, /* it was resized, or the program was continued */
    SCREEN_QUIT,
};

/* Whether standard output is a terminal that can do this. */
bool screen_is_usable(void);

/* Before anything is written to standard output. */
void screen_open(void);
void screen_close(void);

struct screen_size {
    int rows;
    int columns;
};

/* Starts a frame. Long lines are cut. The frame shows at once when
 * screen_wait() is called. */
struct screen_size screen_clear(void);

/* `until_us` is a time from now_us(). It also serves a screen that is not open. */
enum screen_event screen_wait(double until_us);

#endif
