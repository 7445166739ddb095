// What both benchmarks need.

#include <btrlog.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const double WARM_UP = 0.2;

static void check(btrlog_status status) {
    if (status == BTRLOG_OK) return;
    fprintf(stderr, "error: %s\n", btrlog_last_error());
    exit(status);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}
