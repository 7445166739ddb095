// Takes a log over, and appends each line `KEY<TAB>VALUE` of its input as a batch of two records. Prints the second
// one's LSN once it is durable.

#define _POSIX_C_SOURCE 200809L

#include <btrlog.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(btrlog_status status) {
    if (status == BTRLOG_OK) return;
    fprintf(stderr, "%s\n", btrlog_last_error());
    exit(status);
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: c-writer STORE LOG key_file=FILE\n");
        return BTRLOG_INVALID;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    const char *options[] = {argv[3], NULL};
    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    check(btrlog_connect(argv[1], options, &client));
    check(btrlog_find(client, argv[2], &log));
    check(btrlog_take_over(log, 0, &writer));

    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        size_t key_size = strcspn(line, "\t");
        const char *rest = line + key_size;
        btrlog_new_record batch[] = {{.data = line, .size = key_size}, {.data = rest, .size = strcspn(rest, "\n")}};
        uint64_t last;
        check(btrlog_append_batch(writer, batch, 2, &last));
        check(btrlog_sync(writer, last));
        printf("%" PRIu64 "\n", last);
    }
    free(line);
    check(btrlog_close(writer));
    btrlog_writer_free(writer);
    btrlog_log_free(log);
    btrlog_client_free(client);
    return 0;
}
