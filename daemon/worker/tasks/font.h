/* Writes a line of text with the system's fonts, which fontconfig finds and FreeType renders. */
#ifndef WORKER_TASKS_FONT_H
#define WORKER_TASKS_FONT_H

#include "daemon/worker/tasks/result_picture.h"

struct font;

/* A sans-serif of this size in pixels, and other fonts for the characters that it lacks. Call
 * font_close() whatever the result. */
opd_status font_open(struct font **font, int size, opd_error *error);
void font_close(struct font *font); /* takes NULL */

/* The width of UTF-8 text. It is negative if no font has one of its characters, or if that belongs
 * to a script such as Arabic, whose letters cannot just be set one after another. */
int64_t font_measure(struct font *font, const char *text);

/* In black, on a RESULT_RGB picture and clipped to it. `y` is the baseline. */
void font_write(struct font *font, const char *text, struct result_picture *picture, int64_t x,
                int64_t y);

#endif
