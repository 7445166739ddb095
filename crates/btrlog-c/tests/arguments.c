// Bad arguments.

#include "support.h"

#define REFUSES(call, argument) FAILS(call, BTRLOG_INVALID, "`" argument "` is NULL")

static void every_null_is_refused(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    btrlog_scan *scan;
    uint64_t lsn;
    void *data;
    const void *borrowed;
    size_t size;
    bool flag;
    int fd;
    REFUSES(btrlog_connect(NULL, NULL, &client), "store");
    REFUSES(btrlog_connect(store(), NULL, NULL), "client");
    REFUSES(btrlog_create(NULL, "null", NULL, &log), "client");
    REFUSES(btrlog_create(it.client, NULL, NULL, &log), "name");
    REFUSES(btrlog_create(it.client, "null", NULL, NULL), "log");
    REFUSES(btrlog_create_if_missing(NULL, "null", NULL, &log), "client");
    REFUSES(btrlog_create_if_missing(it.client, NULL, NULL, &log), "name");
    REFUSES(btrlog_create_if_missing(it.client, "null", NULL, NULL), "log");
    REFUSES(btrlog_find(NULL, "null", &log), "client");
    REFUSES(btrlog_find(it.client, NULL, &log), "name");
    REFUSES(btrlog_find(it.client, "null", NULL), "log");
    REFUSES(btrlog_trim(NULL, 1, &lsn), "log");
    REFUSES(btrlog_trim(it.log, 1, NULL), "first");
    REFUSES(btrlog_take_over(NULL, 0, &writer), "log");
    REFUSES(btrlog_take_over(it.log, 0, NULL), "writer");
    REFUSES(btrlog_open_with(NULL, NULL, &writer), "log");
    REFUSES(btrlog_open_with(it.log, NULL, NULL), "writer");
    REFUSES(btrlog_take_over_with(NULL, NULL, &writer), "log");
    REFUSES(btrlog_take_over_with(it.log, NULL, NULL), "writer");
    REFUSES(btrlog_stand_by(NULL, NULL, NULL, NULL, &writer), "log");
    REFUSES(btrlog_stand_by(it.log, NULL, NULL, NULL, NULL), "writer");
    REFUSES(btrlog_has_lease(NULL, &flag), "writer");
    REFUSES(btrlog_has_lease(it.writer, NULL), "has_lease");
    REFUSES(btrlog_await_loss(NULL, 0), "writer");
    REFUSES(btrlog_next_lsn(NULL, &lsn), "writer");
    REFUSES(btrlog_next_lsn(it.writer, NULL), "lsn");
    REFUSES(btrlog_committed_lsn(NULL, &lsn), "writer");
    REFUSES(btrlog_committed_lsn(it.writer, NULL), "lsn");
    REFUSES(btrlog_append(NULL, "x", 1, &lsn), "writer");
    REFUSES(btrlog_append(it.writer, NULL, 1, &lsn), "data");
    REFUSES(btrlog_append(it.writer, "x", 1, NULL), "lsn");
    REFUSES(btrlog_try_append(NULL, "x", 1, &lsn), "writer");
    REFUSES(btrlog_try_append(it.writer, NULL, 1, &lsn), "data");
    REFUSES(btrlog_try_append(it.writer, "x", 1, NULL), "lsn");
    REFUSES(btrlog_sync(NULL, 0), "writer");
    REFUSES(btrlog_writer_fd(NULL, &fd), "writer");
    REFUSES(btrlog_writer_fd(it.writer, NULL), "fd");
    REFUSES(btrlog_poll(NULL, &lsn), "writer");
    REFUSES(btrlog_poll(it.writer, NULL), "committed");
    REFUSES(btrlog_confirm(NULL), "writer");
    REFUSES(btrlog_close(NULL), "writer");
    REFUSES(btrlog_read(NULL, 1, &data, &size), "log");
    REFUSES(btrlog_read(it.log, 1, NULL, &size), "data");
    REFUSES(btrlog_read(it.log, 1, &data, NULL), "size");
    REFUSES(btrlog_writer_read(NULL, 1, &data, &size), "writer");
    REFUSES(btrlog_writer_read(it.writer, 1, NULL, &size), "data");
    REFUSES(btrlog_writer_read(it.writer, 1, &data, NULL), "size");
    REFUSES(btrlog_scan_start(NULL, 0, 9, &scan), "log");
    REFUSES(btrlog_scan_start(it.log, 0, 9, NULL), "scan");
    CHECK(!client && !log && !writer && !scan && !data && lsn == 0 && size == 0 && fd == -1);
    OK(btrlog_scan_start(it.log, 0, 9, &scan));
    REFUSES(btrlog_scan_next(NULL, &lsn, &borrowed, &size), "scan");
    REFUSES(btrlog_scan_next(scan, NULL, &borrowed, &size), "lsn");
    REFUSES(btrlog_scan_next(scan, &lsn, NULL, &size), "data");
    REFUSES(btrlog_scan_next(scan, &lsn, &borrowed, NULL), "size");
    REFUSES(btrlog_scan_is_complete(NULL, &flag), "scan");
    REFUSES(btrlog_scan_is_complete(scan, NULL), "is_complete");
    btrlog_scan_free(scan);
    btrlog_client_free(NULL);
    btrlog_log_free(NULL);
    btrlog_writer_free(NULL);
    btrlog_scan_free(NULL);
    btrlog_data_free(NULL);

    // None of them created, fenced or appended.
    FAILS(btrlog_find(it.client, "null", &log), BTRLOG_NOT_FOUND, "null");
    CHECK(commit(it.writer, "one") == 1);
    tear_down(&it);
}

static void every_null_is_refused_in_reading_and_keeping(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_scan *scan;
    btrlog_record *record;
    const btrlog_record *borrowed;
    btrlog_log_info *info;
    uint64_t lsn;
    bool flag;
    REFUSES(btrlog_writer_trim(NULL, 1, &lsn), "writer");
    REFUSES(btrlog_writer_trim(it.writer, 1, NULL), "first");
    REFUSES(btrlog_read_record(NULL, 1, &record), "log");
    REFUSES(btrlog_read_record(it.log, 1, NULL), "record");
    REFUSES(btrlog_writer_read_record(NULL, 1, &record), "writer");
    REFUSES(btrlog_writer_read_record(it.writer, 1, NULL), "record");
    REFUSES(btrlog_seek(NULL, 1, &lsn), "log");
    REFUSES(btrlog_seek(it.log, 1, NULL), "lsn");
    REFUSES(btrlog_follow(NULL, 0, 9, &scan), "log");
    REFUSES(btrlog_follow(it.log, 0, 9, NULL), "scan");
    REFUSES(btrlog_hold(NULL, "a", 1), "log");
    REFUSES(btrlog_hold(it.log, NULL, 1), "name");
    REFUSES(btrlog_release(NULL, "a"), "log");
    REFUSES(btrlog_release(it.log, NULL), "name");
    REFUSES(btrlog_save_consumer(NULL, "a", 1, 0), "log");
    REFUSES(btrlog_save_consumer(it.log, NULL, 1, 0), "name");
    REFUSES(btrlog_consumer(NULL, "a", &lsn), "log");
    REFUSES(btrlog_consumer(it.log, NULL, &lsn), "name");
    REFUSES(btrlog_consumer(it.log, "a", NULL), "next_lsn");
    REFUSES(btrlog_remove_consumer(NULL, "a"), "log");
    REFUSES(btrlog_remove_consumer(it.log, NULL), "name");
    REFUSES(btrlog_info(NULL, &info), "log");
    REFUSES(btrlog_info(it.log, NULL), "info");
    REFUSES(btrlog_scan_next_record(NULL, &borrowed), "scan");
    REFUSES(btrlog_scan_wait(NULL, 0, &flag), "scan");
    CHECK(!scan && !record && !borrowed && !info && !flag && lsn == 0);
    OK(btrlog_follow(it.log, 0, 9, &scan));
    REFUSES(btrlog_scan_next_record(scan, NULL), "record");
    REFUSES(btrlog_scan_wait(scan, 0, NULL), "is_ready");
    btrlog_scan_free(scan);
    btrlog_record_free(NULL);
    btrlog_info_free(NULL);
    tear_down(&it);
}

typedef btrlog_status append_call(const btrlog_writer *, const btrlog_new_record *, size_t, uint64_t *);

// Each bad record comes after a good one, which must not be appended either.
static void refuse_bad_batches(append_call *append) {
    static const char large[BTRLOG_RECORD_SIZE_MAX];
    const btrlog_header no_name = {NULL, 1, "v", 1}, no_value = {"n", 1, NULL, 1}, small = {"n", 1, "v", 1};
    const btrlog_header negative = {"n", (size_t)-1, "v", (size_t)-1};
    const struct {
        btrlog_new_record record;
        const char *words;
    } cases[] = {
        {{.size = 1}, "`data` is NULL"},
        {{.header_count = 1}, "`headers` is NULL"},
        {{.headers = &no_name, .header_count = 1}, "`name` is NULL"},
        {{.headers = &no_value, .header_count = 1}, "`value` is NULL"},
        {{.data = "x", .size = (size_t)-1}, "8 MiB"},
        {{.headers = &small, .header_count = (size_t)-1}, "8 MiB"},
        {{.headers = &negative, .header_count = 1}, "8 MiB"},
        {{.data = large, .size = sizeof large - 13, .headers = &small, .header_count = 1}, "8 MiB"},
        {{.time_us = UINT64_MAX}, "a day ahead"},
    };
    struct fixture it = set_up(NULL, NULL);
    btrlog_new_record batch[2] = {{.data = "good", .size = 4}};
    uint64_t last;
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        batch[1] = cases[at].record;
        last = 7;
        FAILS(append(it.writer, batch, 2, &last), BTRLOG_INVALID, cases[at].words);
        CHECK(last == 0);
    }
    REFUSES(append(NULL, batch, 1, &last), "writer");
    REFUSES(append(it.writer, NULL, 1, &last), "records");
    REFUSES(append(it.writer, batch, 1, NULL), "last");
    FAILS(append(it.writer, NULL, 0, &last), BTRLOG_INVALID, "at least one record");
    FAILS(append(it.writer, batch, (size_t)-1, &last), BTRLOG_INVALID, "16 MiB");
    batch[0] = (btrlog_new_record){.data = large, .size = sizeof large};
    batch[1] = (btrlog_new_record){.data = large, .size = BTRLOG_BATCH_SIZE_MAX - sizeof large - 2 * 16 + 1};
    FAILS(append(it.writer, batch, 2, &last), BTRLOG_INVALID, "16 MiB");
    CHECK(commit(it.writer, "one") == 1);
    tear_down(&it);
}

static void a_bad_batch_appends_nothing(void) {
    refuse_bad_batches(btrlog_append_batch);
    refuse_bad_batches(btrlog_try_append_batch);
}

static void bad_names_and_sizes_are_refused(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_client *client;
    btrlog_log *log;
    uint64_t lsn;
    FAILS(btrlog_connect("caf\xe9", NULL, &client), BTRLOG_INVALID, "`store` is not UTF-8 at byte 3");
    FAILS(btrlog_create(it.client, "caf\xe9", NULL, &log), BTRLOG_INVALID, "`name` is not UTF-8");
    FAILS(btrlog_create(it.client, "a/../b", NULL, &log), BTRLOG_INVALID, "a/../b");
    FAILS(btrlog_append(it.writer, "x", BTRLOG_RECORD_SIZE_MAX + 1, &lsn), BTRLOG_INVALID, "8 MiB");
    FAILS(btrlog_try_append(it.writer, "x", (size_t)-1, &lsn), BTRLOG_INVALID, "8 MiB");
    FAILS(btrlog_hold(it.log, "", 1), BTRLOG_INVALID, "1 to 64 bytes");
    FAILS(btrlog_hold(it.log, "caf\xe9", 1), BTRLOG_INVALID, "`name` is not UTF-8");
    FAILS(btrlog_save_consumer(it.log, "a\nb", 1, 0), BTRLOG_INVALID, "control characters");
    FAILS(btrlog_consumer(it.log, "", &lsn), BTRLOG_INVALID, "1 to 64 bytes");
    FAILS(btrlog_writer_trim(it.writer, UINT64_MAX, &lsn), BTRLOG_INVALID, "committed");
    FAILS(btrlog_sync(it.writer, UINT64_MAX), BTRLOG_INVALID, "not been appended");
    tear_down(&it);
}

static void options_are_checked(void) {
    struct fixture it = set_up(OPTIONS("zone=a", "tail_size=1048576", "datagram_size_max=1200"),
                               OPTIONS("fallback=bucket", "replicas=3", "write_quorum=3", "segment_size=4096"));
    btrlog_client *client;
    btrlog_log *log;
    CHECK(commit(it.writer, "one") == 1);
    FAILS(btrlog_connect(store(), OPTIONS("mode=bucket"), &client), BTRLOG_INVALID, "choose from key_file, zone");
    FAILS(btrlog_connect(store(), OPTIONS("zone"), &client), BTRLOG_INVALID, "name=value");
    FAILS(btrlog_connect(store(), OPTIONS("zone=\xff"), &client), BTRLOG_INVALID, "UTF-8");
    FAILS(btrlog_connect(store(), OPTIONS("timeout_ms=5s"), &client), BTRLOG_INVALID, "whole number");
    FAILS(btrlog_connect(store(), OPTIONS("timeout_ms=0"), &client), BTRLOG_INVALID, "zero");
    FAILS(btrlog_connect(store(), OPTIONS("datagram_size_max=5"), &client), BTRLOG_INVALID, "datagrams of 5");
    FAILS(btrlog_connect(store(), OPTIONS("key_file=missing.key"), &client), BTRLOG_UNAUTHORIZED, "missing.key");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("mode=fast"), &log), BTRLOG_INVALID, "quorum, bucket or chain");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("replicas=77"), &log), BTRLOG_INVALID, "77");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("puts_in_flight=777"), &log), BTRLOG_INVALID, "777");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("puts_per_second=-1"), &log), BTRLOG_INVALID, "whole number");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("compression=gzip"), &log), BTRLOG_INVALID, "zstd or none");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("retain_age_s=7d"), &log), BTRLOG_INVALID, "no unit, or none");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("retain_age_s=0"), &log), BTRLOG_INVALID, "less than a second");
    FAILS(btrlog_create(it.client, "bad", OPTIONS("retain_size=0"), &log), BTRLOG_INVALID, "0 bytes");
    const char *endless[65];
    for (int at = 0; at < 65; at++) endless[at] = "zone=a";
    FAILS(btrlog_connect(store(), endless, &client), BTRLOG_INVALID, "end the array with NULL");
    tear_down(&it);
}

void test_arguments(void) {
    RUN(every_null_is_refused);
    RUN(every_null_is_refused_in_reading_and_keeping);
    RUN(a_bad_batch_appends_nothing);
    RUN(bad_names_and_sizes_are_refused);
    RUN(options_are_checked);
}
