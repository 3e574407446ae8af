/* No worker loads a pipeline. Its state follows its members': it is loading while one of them is,
 * has failed while one is missing or does not fit, and otherwise is ready. */
#ifndef SERVER_MODELS_PIPELINE_REVIEW_H
#define SERVER_MODELS_PIPELINE_REVIEW_H

#include "daemon/server/models/reconcile.h"

/* Call it whenever the models have changed. */
void pipelines_review(struct models *models, struct folder_watch *watch);

#endif
