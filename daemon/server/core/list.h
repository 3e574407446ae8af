/* Loops over the lists of <sys/queue.h>. They declare `item`, and the body may remove and free it.
 */
#ifndef SERVER_CORE_LIST_H
#define SERVER_CORE_LIST_H

#include <sys/queue.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is being declared */
#define FOR_EACH_LINKED(item, first, next)                                                         \
    for (__typeof__(&*(first)) item = (first), item##_next; item && (item##_next = (next), 1);     \
         item = item##_next)
/* NOLINTEND(bugprone-macro-parentheses) */

#define FOR_EACH_IN_TAILQ(item, head, field)                                                       \
    FOR_EACH_LINKED(item, TAILQ_FIRST(head), TAILQ_NEXT(item, field))
#define FOR_EACH_IN_LIST(item, head, field)                                                        \
    FOR_EACH_LINKED(item, LIST_FIRST(head), LIST_NEXT(item, field))

#endif
