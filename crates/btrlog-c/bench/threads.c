// Commits a second from threads that each append 128 bytes and sync, like `btrlog bench append --threads`.

#define _POSIX_C_SOURCE 200809L

#include <btrlog.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common.h"

enum { THREADS_MAX = 1024 };

typedef struct {
    pthread_t thread;
    btrlog_log *log;
    btrlog_writer *writer;
    double start, end;
    uint64_t acknowledged, measured;
} Caller;

static void *commit(void *argument) {
    Caller *caller = argument;
    const char record[128] = {0};
    uint64_t acknowledged = 0, measured = 0;
    for (double time = now(); time < caller->end; acknowledged++) {
        uint64_t lsn;
        check(btrlog_append(caller->writer, record, sizeof record, &lsn));
        check(btrlog_sync(caller->writer, lsn));
        time = now();
        measured += time >= caller->start && time < caller->end;
    }
    caller->acknowledged = acknowledged;
    caller->measured = measured;
    return NULL;
}

int main(int argc, char **argv) {
    const char *store = getenv("BTRLOG_STORE");
    int threads = argc == 4 ? atoi(argv[1]) : 0, logs = argc == 4 ? atoi(argv[2]) : 0;
    double seconds = argc == 4 ? atof(argv[3]) : 0;
    if (!store || logs < 1 || threads < logs || threads > THREADS_MAX || seconds <= 0) {
        fputs("usage: BTRLOG_STORE=URL threads THREADS LOGS SECONDS\n", stderr);
        return BTRLOG_INVALID;
    }
    static Caller callers[THREADS_MAX];
    btrlog_client *client;
    check(btrlog_connect(store, (const char *[]){"datagram_size_max=1472", NULL}, &client));
    for (int index = 0; index < logs; index++) {
        char name[64];
        snprintf(name, sizeof name, "threads-%ld-%d", (long)getpid(), index);
        check(btrlog_create(client, name, (const char *[]){"mode=quorum", NULL}, &callers[index].log));
        check(btrlog_take_over(callers[index].log, 0, &callers[index].writer));
    }

    double start = now() + WARM_UP;
    for (int index = 0; index < threads; index++) {
        Caller *caller = &callers[index];
        if (index >= logs) caller->writer = callers[index % logs].writer;
        caller->start = start;
        caller->end = start + seconds;
        if (pthread_create(&caller->thread, NULL, commit, caller) != 0) {
            fputs("threads: a thread cannot be started\n", stderr);
            return EXIT_FAILURE;
        }
    }
    uint64_t acknowledged = 0, measured = 0, committed = 0;
    for (int index = 0; index < threads; index++) {
        pthread_join(callers[index].thread, NULL);
        acknowledged += callers[index].acknowledged;
        measured += callers[index].measured;
    }

    for (int index = 0; index < logs; index++) {
        uint64_t last;
        check(btrlog_poll(callers[index].writer, &last));
        committed += last;
        check(btrlog_close(callers[index].writer));
        btrlog_writer_free(callers[index].writer);
        btrlog_log_free(callers[index].log);
    }
    btrlog_client_free(client);
    if (committed != acknowledged) {
        fputs("threads: the logs do not end at the last acknowledged records\n", stderr);
        return EXIT_FAILURE;
    }
    printf("{\"ops_per_s\": %.0f}\n", (double)measured / seconds);
    return 0;
}
