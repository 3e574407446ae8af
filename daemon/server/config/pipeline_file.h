/* Reads a pipeline that detects and crops. docs/reference/pipelines.md explains each key. */
#ifndef SERVER_CONFIG_PIPELINE_FILE_H
#define SERVER_CONFIG_PIPELINE_FILE_H

#include "daemon/server/config/pipeline.h"

#define PIPELINE_SUFFIX ".pipeline"

bool is_pipeline_file(const char *path);

/* Fills a new pipeline from the file at its path. */
opd_status pipeline_file_read(struct pipeline *pipeline, opd_error *error);

#endif
