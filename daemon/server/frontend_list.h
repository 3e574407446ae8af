/* All the front ends. To add one, add its methods to the table in frontend_list.c. */
#ifndef SERVER_FRONTEND_LIST_H
#define SERVER_FRONTEND_LIST_H

#include "daemon/server/frontends/common/frontend.h"

/* It ends with NULL. */
extern const struct frontend_methods *const frontend_table[];

/* Zeroed, it takes every function below. */
struct frontend_list {
    struct frontend *items[8];
    size_t count;
};

/* Each starts as a copy of `shared`. Whatever the result, they must be closed, and freed after the
 * loop has ended. */
opd_status frontends_start(struct frontend_list *list, const struct frontend *shared,
                           opd_error *error);
void frontends_close(struct frontend_list *list, const opd_error *error);
void frontends_free(struct frontend_list *list);

/* These do for all what struct frontend_methods says of one. */
void frontends_reload(struct frontend_list *list);
bool frontends_answer(struct frontend_list *list);
size_t frontends_unsent(const struct frontend_list *list);
bool frontends_are_idle(struct frontend_list *list);
bool frontends_drain(struct frontend_list *list);

#endif
