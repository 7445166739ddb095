// Batches, headers, times and followers.

#include "support.h"

#include <sys/time.h>

// Times in 2001, a second apart.
#define AT(second) (UINT64_C(1000000000000000) + (second) * UINT64_C(1000000))

static bool has(const void *data, size_t size, const char *expected) {
    return size == strlen(expected) && memcmp(data, expected, size) == 0;
}

static uint64_t now_us(void) {
    struct timeval now;
    CHECK(gettimeofday(&now, NULL) == 0);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_usec;
}

static const btrlog_record *next(btrlog_scan *scan, uint64_t lsn, const char *expected) {
    const btrlog_record *record;
    OK(btrlog_scan_next_record(scan, &record));
    CHECK(record && record->lsn == lsn && has(record->data, record->size, expected));
    return record;
}

static const btrlog_header HEADERS[] = {{"type", 4, "debit", 5}, {"type", 4, "a\0b", 3}, {NULL, 0, NULL, 0}};
static const btrlog_new_record TRANSFER[] = {
    {.data = "debit a", .size = 7, .headers = HEADERS, .header_count = 3, .time_us = AT(1)},
    {.data = "credit b", .size = 8, .time_us = AT(2)},
};

static void check_debit(const btrlog_record *record) {
    const btrlog_header *headers = record->headers;
    CHECK(record->lsn == 1 && has(record->data, record->size, "debit a"));
    CHECK(record->time_us == AT(1) && !record->ends_batch && record->header_count == 3);
    CHECK(has(headers[0].name, headers[0].name_size, "type") && has(headers[0].value, headers[0].value_size, "debit"));
    CHECK(headers[1].value_size == 3 && memcmp(headers[1].value, "a\0b", 3) == 0);
    CHECK(headers[2].name_size == 0 && headers[2].value_size == 0);
}

static void read_a_batch_back(const char *mode, uint64_t epoch) {
    struct fixture it = set_up(NULL, OPTIONS(mode));
    uint64_t last, began_us = now_us();
    btrlog_record *recent, *copy;
    OK(btrlog_append_batch(it.writer, TRANSFER, 2, &last));
    CHECK(last == 2);
    OK(btrlog_writer_read_record(it.writer, 1, &recent));
    // The first record cannot commit without the second.
    OK(btrlog_sync(it.writer, 1));
    OK(btrlog_committed_lsn(it.writer, &last));
    CHECK(last == 2);
    OK(btrlog_append_batch(it.writer, &(btrlog_new_record){.size = 0}, 1, &last));
    OK(btrlog_close(it.writer));

    btrlog_log *log = find_again(&it);
    btrlog_scan *scan;
    OK(btrlog_scan_start(log, 0, UINT64_MAX, &scan));
    check_debit(next(scan, 1, "debit a"));
    const btrlog_record *record = next(scan, 2, "credit b");
    CHECK(record->ends_batch && record->time_us == AT(2) && record->epoch == epoch);
    CHECK(record->headers == NULL && record->header_count == 0);
    record = next(scan, 3, "");
    // The client's clock may lag a little.
    CHECK(record->ends_batch && record->time_us > began_us - PATIENCE_MS * UINT64_C(1000));
    OK(btrlog_scan_next_record(scan, &record));
    CHECK(record == NULL);
    FAILS(btrlog_read_record(log, 4, &copy), BTRLOG_NOT_FOUND, "LSN 4");
    OK(btrlog_read_record(log, 1, &copy));
    btrlog_scan_free(scan);
    btrlog_log_free(log);
    tear_down(&it);

    // Copies outlive their client.
    check_debit(recent);
    check_debit(copy);
    btrlog_record_free(recent);
    btrlog_record_free(copy);
}

static void a_batch_keeps_its_headers_and_times_in_every_mode(void) {
    read_a_batch_back("mode=quorum", 1);
    read_a_batch_back("mode=bucket", 1);
    read_a_batch_back("mode=chain", 0);
}

static void a_seek_finds_a_time_that_never_falls(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t lsn;
    const btrlog_new_record records[] = {
        {.time_us = AT(1)}, {.time_us = AT(5)}, {.time_us = AT(3)}, {.time_us = AT(9)}};
    OK(btrlog_append_batch(it.writer, records, 4, &lsn));
    OK(btrlog_sync(it.writer, lsn));
    btrlog_record *record;
    OK(btrlog_read_record(it.log, 3, &record));
    CHECK(record->time_us == AT(5));
    btrlog_record_free(record);
    const uint64_t expected[][2] = {{0, 1}, {AT(1), 1}, {AT(1) + 1, 2}, {AT(6), 4}, {AT(10), 5}, {UINT64_MAX, 5}};
    for (size_t at = 0; at < sizeof expected / sizeof *expected; at++) {
        OK(btrlog_seek(it.log, expected[at][0], &lsn));
        CHECK(lsn == expected[at][1]);
    }
    tear_down(&it);
}

static void a_follower_waits_as_long_as_it_is_told_and_across_writers(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_log *log = find_again(&it);
    btrlog_scan *scan;
    btrlog_writer *successor;
    bool is_ready;
    OK(btrlog_follow(log, 0, 3, &scan));
    OK(btrlog_scan_wait(scan, 0, &is_ready));
    CHECK(!is_ready);
    OK(btrlog_scan_wait(scan, 20, &is_ready));
    CHECK(!is_ready);
    commit(it.writer, "one");
    // No wait takes a record.
    for (int round = 0; round < 2; round++) {
        OK(btrlog_scan_wait(scan, PATIENCE_MS, &is_ready));
        CHECK(is_ready);
    }
    const btrlog_record *record = next(scan, 1, "one");
    uint64_t epoch = record->epoch;

    OK(btrlog_take_over(it.log, 0, &successor));
    commit(successor, "two");
    OK(btrlog_scan_wait(scan, UINT64_MAX, &is_ready));
    // Nor does it spoil the last one.
    CHECK(is_ready && has(record->data, record->size, "one"));
    CHECK(next(scan, 2, "two")->epoch > epoch);
    OK(btrlog_scan_wait(scan, PATIENCE_MS, &is_ready));
    OK(btrlog_scan_next_record(scan, &record));
    CHECK(is_ready && record == NULL);
    btrlog_scan_free(scan);
    btrlog_writer_free(successor);
    btrlog_log_free(log);
    tear_down(&it);
}

static void a_failure_in_a_wait_is_final(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t first;
    btrlog_scan *scan;
    const btrlog_record *record;
    bool is_ready;
    commit(it.writer, "one");
    OK(btrlog_writer_trim(it.writer, commit(it.writer, "two"), &first));
    OK(btrlog_follow(it.log, 1, UINT64_MAX, &scan));
    FAILS(btrlog_scan_wait(scan, PATIENCE_MS, &is_ready), BTRLOG_TRIMMED, "trimmed");
    FAILS(btrlog_scan_next_record(scan, &record), BTRLOG_TRIMMED, "trimmed");
    CHECK(!is_ready && record == NULL);
    btrlog_scan_free(scan);
    tear_down(&it);
}

void test_records(void) {
    RUN(a_batch_keeps_its_headers_and_times_in_every_mode);
    RUN(a_seek_finds_a_time_that_never_falls);
    RUN(a_follower_waits_as_long_as_it_is_told_and_across_writers);
    RUN(a_failure_in_a_wait_is_final);
}
