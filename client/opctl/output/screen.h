/* The terminal, taken over for a live view. It is given back on close, and on any signal that ends
 * or stops the program. */
#ifndef OPCTL_SCREEN_H
#define OPCTL_SCREEN_H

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

/* `until_ms` is a time from screen_now_ms(). It also serves a screen that is not open. */
enum screen_event screen_wait(int64_t until_ms);
int64_t screen_now_ms(void);

#endif
