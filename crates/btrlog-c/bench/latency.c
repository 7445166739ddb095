// Commit latency from C, one 128-byte record at a time, like `btrlog bench append`.

#define _POSIX_C_SOURCE 200809L

#include <btrlog.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"

enum { SAMPLES_MAX = 1 << 22 };

static char record[128];

static void commit_blocking(const btrlog_writer *writer) {
    uint64_t lsn;
    check(btrlog_append(writer, record, sizeof record, &lsn));
    check(btrlog_sync(writer, lsn));
}

static void commit_in_loop(const btrlog_writer *writer) {
    uint64_t lsn, committed = 0;
    struct pollfd watched = {.events = POLLIN};
    check(btrlog_writer_fd(writer, &watched.fd));
    // The window is empty, so there is room.
    check(btrlog_try_append(writer, record, sizeof record, &lsn));
    while (committed < lsn) {
        if (poll(&watched, 1, -1) == 1) check(btrlog_poll(writer, &committed));
    }
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    const char *store = getenv("BTRLOG_STORE"), *way = argc == 3 ? argv[1] : "";
    double seconds = argc == 3 ? atof(argv[2]) : 0;
    // "mixed" times a commit in the loop straight after a blocking one, whose caller was reading the socket.
    bool is_blocking = strcmp(way, "blocking") == 0, is_mixed = strcmp(way, "mixed") == 0;
    if (!store || seconds <= 0 || !(is_blocking || is_mixed || strcmp(way, "loop") == 0)) {
        fputs("usage: BTRLOG_STORE=URL latency blocking|loop|mixed SECONDS\n", stderr);
        return BTRLOG_INVALID;
    }
    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    check(btrlog_connect(store, NULL, &client));
    check(btrlog_create(client, way, (const char *[]){"mode=quorum", NULL}, &log));
    check(btrlog_take_over(log, 0, &writer));

    static double samples[SAMPLES_MAX];
    size_t count = 0;
    for (double from = now() + WARM_UP; count == 0 || (count < SAMPLES_MAX && now() < from + seconds);) {
        if (is_mixed) commit_blocking(writer);
        double began = now();
        (is_blocking ? commit_blocking : commit_in_loop)(writer);
        if (began >= from) samples[count++] = (now() - began) * 1e6;
    }
    check(btrlog_close(writer));
    btrlog_writer_free(writer);
    btrlog_log_free(log);
    btrlog_client_free(client);

    qsort(samples, count, sizeof *samples, compare);
    printf("{\"p50_us\": %.0f, \"p99_us\": %.0f}\n", samples[count / 2], samples[count * 99 / 100]);
    return 0;
}
