/* Finds the step that a conversion is made for. The search converts wherever that is cheapest,
 * which may be many steps away from it, past operators that would take either layout. */
#ifndef ENGINE_PLAN_CONVERSION_CAUSE_H
#define ENGINE_PLAN_CONVERSION_CAUSE_H

#include "daemon/engine/plan/plan.h"

/* The first later step that could not take the layout which the conversion gives up. That is a
 * scatter if only the request stands in the way. NULL if there is none, or no memory. */
const struct step *conversion_consumer(const struct plan *plan, const struct step *conversion);

/* The last earlier step that could not give the layout which the conversion makes; likewise. */
const struct step *conversion_producer(const struct plan *plan, const struct step *conversion);

#endif
