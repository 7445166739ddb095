// A C writer for the upgrade drill, which builds it once, against the release's header, and runs it with both libraries.
//
// Usage: append STORE LOG. It takes the log over, appends each line of its input, and prints the LSN once that is durable.

#define _POSIX_C_SOURCE 200809L

#include <btrlog.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(btrlog_status status) {
    if (status == BTRLOG_OK) return;
    fprintf(stderr, "append: %s\n", btrlog_last_error());
    exit(status);
}

int main(int argc, char **argv) {
    if (argc != 3) return BTRLOG_INVALID;
    setvbuf(stdout, NULL, _IOLBF, 0);

    char key[4096];
    const char *file = getenv("BTRLOG_KEY_FILE");
    snprintf(key, sizeof key, "key_file=%s", file ? file : "");
    const char *options[] = {key, NULL};

    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    check(btrlog_connect(argv[1], file ? options : NULL, &client));
    check(btrlog_find(client, argv[2], &log));
    check(btrlog_take_over(log, 0, &writer));

    char *line = NULL;
    size_t room = 0;
    for (ssize_t size; (size = getline(&line, &room, stdin)) > 0;) {
        uint64_t lsn;
        check(btrlog_append(writer, line, (size_t)size - 1, &lsn));
        check(btrlog_sync(writer, lsn));
        printf("%" PRIu64 "\n", lsn);
    }
    free(line);

    check(btrlog_close(writer));
    btrlog_writer_free(writer);
    btrlog_log_free(log);
    btrlog_client_free(client);
    return 0;
}
