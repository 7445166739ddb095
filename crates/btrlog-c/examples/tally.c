// Adds up the numbers on its input, one a line, and keeps the tally in a log. Killed at any moment, it recovers every
// number that it has acknowledged.
//
// A record is "+ NUMBER", or the checkpoint "= COUNT SUM", before which the log is trimmed. Each is a whole change. One
// that takes several records needs btrlog_append_batch, or a crash could leave a part of it.

#define _POSIX_C_SOURCE 200809L

#include <btrlog.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct tally {
    uint64_t count, sum;
};

// What has been read and not yet appended.
struct input {
    char bytes[4096];
    size_t size;
    bool has_ended;
};

static void fail(int status, const char *message) {
    fprintf(stderr, "tally: %s\n", message);
    exit(status);
}

static void check(btrlog_status status) {
    if (status != BTRLOG_OK) fail(status, btrlog_last_error());
}

static struct tally recover(const btrlog_log *log, uint64_t until) {
    struct tally tally = {0, 0};
    btrlog_scan *scan;
    check(btrlog_scan_start(log, 0, until, &scan));
    for (;;) {
        uint64_t lsn, number;
        const void *data;
        size_t size;
        check(btrlog_scan_next(scan, &lsn, &data, &size));
        if (lsn == 0) break;
        char text[64] = "";
        if (size < sizeof text) memcpy(text, data, size);
        if (sscanf(text, "+ %" SCNu64, &number) == 1) {
            tally.count += 1;
            tally.sum += number;
        } else if (sscanf(text, "= %" SCNu64 " %" SCNu64, &tally.count, &tally.sum) != 2) {
            fail(BTRLOG_CORRUPT, "this log is not a tally: name another");
        }
    }
    btrlog_scan_free(scan);
    return tally;
}

// The blocking way to commit. Returns the checkpoint's LSN.
static uint64_t checkpoint(const btrlog_writer *writer, struct tally tally) {
    char text[64];
    int size = snprintf(text, sizeof text, "= %" PRIu64 " %" PRIu64, tally.count, tally.sum);
    uint64_t lsn, first;
    check(btrlog_append(writer, text, (size_t)size, &lsn));
    check(btrlog_sync(writer, lsn));
    // A writer that has been fenced in the meantime trims nothing.
    check(btrlog_writer_trim(writer, lsn, &first));
    return lsn;
}

static void read_more(struct input *input) {
    ssize_t size = read(STDIN_FILENO, input->bytes + input->size, sizeof input->bytes - input->size);
    if (size < 0 && errno != EINTR) fail(BTRLOG_ERROR, strerror(errno));
    if (size > 0) input->size += (size_t)size;
    input->has_ended = size == 0;
    if (input->has_ended && input->size > 0) input->bytes[input->size++] = '\n';
}

// Appends whole lines, and moves `last` along. Returns false if the window filled first.
static bool append_lines(const btrlog_writer *writer, struct input *input, uint64_t *last) {
    char *line = input->bytes, *end;
    for (size_t left = input->size; (end = memchr(line, '\n', left)) != NULL || left > 19;) {
        size_t digits = end ? (size_t)(end - line) : left;
        if (digits == 0 || digits > 19 || strspn(line, "0123456789") != digits) {
            fail(BTRLOG_INVALID, "a line is not a number of up to 19 digits: correct the input");
        }
        char text[32] = "+ ";
        uint64_t lsn;
        memcpy(text + 2, line, digits);
        check(btrlog_try_append(writer, text, 2 + digits, &lsn));
        if (lsn == 0) break;
        *last = lsn;
        line += digits + 1;
        left -= digits + 1;
    }
    input->size -= (size_t)(line - input->bytes);
    memmove(input->bytes, line, input->size);
    return end == NULL;
}

// The event loop. Number `count + n` gets the LSN `base + n`.
static void serve(const btrlog_writer *writer, uint64_t count, uint64_t base) {
    struct input input = {.size = 0};
    struct pollfd fds[2] = {{.events = POLLIN}, {.fd = STDIN_FILENO, .events = POLLIN}};
    check(btrlog_writer_fd(writer, &fds[0].fd));
    uint64_t last = base, acknowledged = base;
    while (!input.has_ended || input.size > 0 || acknowledged < last) {
        if (poll(fds, 2, -1) < 0) {
            if (errno == EINTR) continue;
            fail(BTRLOG_ERROR, strerror(errno));
        }
        if (fds[1].revents) read_more(&input);
        bool has_room = append_lines(writer, &input, &last);
        fds[1].fd = has_room && !input.has_ended ? STDIN_FILENO : -1;

        uint64_t committed;
        btrlog_status status = btrlog_poll(writer, &committed);
        if (committed > acknowledged) {
            acknowledged = committed;
            printf("acknowledged %" PRIu64 "\n", count + (committed - base));
        }
        // The writer keeps trying through an outage.
        if (status == BTRLOG_UNAVAILABLE) fprintf(stderr, "tally: %s\n", btrlog_last_error());
        else check(status);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) fail(BTRLOG_INVALID, "usage: tally STORE LOG < NUMBERS");
    setvbuf(stdout, NULL, _IOLBF, 0);

    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    uint64_t next;
    check(btrlog_connect(argv[1], NULL, &client));
    check(btrlog_create_if_missing(client, argv[2], NULL, &log));
    check(btrlog_take_over(log, 0, &writer));
    check(btrlog_next_lsn(writer, &next));

    struct tally tally = recover(log, next);
    printf("recovered %" PRIu64 " numbers with sum %" PRIu64 "\n", tally.count, tally.sum);
    serve(writer, tally.count, checkpoint(writer, tally));

    check(btrlog_close(writer));
    btrlog_writer_free(writer);
    btrlog_log_free(log);
    btrlog_client_free(client);
    return 0;
}
