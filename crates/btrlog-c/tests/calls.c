// The blocking calls, used as intended.

#include "support.h"

#include <pthread.h>

static void check_next(btrlog_scan *scan, uint64_t expected_lsn, const char *expected) {
    uint64_t lsn;
    const void *data;
    size_t size;
    OK(btrlog_scan_next(scan, &lsn, &data, &size));
    CHECK(lsn == expected_lsn && size == strlen(expected) && (size == 0 || memcmp(data, expected, size) == 0));
}

static void records_are_read_scanned_and_trimmed(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t lsn;
    void *data;
    size_t size;
    CHECK(commit(it.writer, "one") == 1);
    OK(btrlog_append(it.writer, NULL, 0, &lsn));
    OK(btrlog_append(it.writer, "three", 5, &lsn));
    OK(btrlog_writer_read(it.writer, 3, &data, &size));
    CHECK(lsn == 3 && size == 5 && memcmp(data, "three", 5) == 0);
    btrlog_data_free(data);
    OK(btrlog_close(it.writer));
    OK(btrlog_committed_lsn(it.writer, &lsn));
    CHECK(lsn == 3);
    FAILS(btrlog_append(it.writer, "x", 1, &lsn), BTRLOG_INVALID, "closed");

    btrlog_log *log = find_again(&it);
    OK(btrlog_read(log, 1, &data, &size));
    CHECK(size == 3 && memcmp(data, "one", 3) == 0);
    btrlog_data_free(data);
    OK(btrlog_read(log, 2, &data, &size));
    CHECK(data != NULL && size == 0);
    btrlog_data_free(data);
    FAILS(btrlog_read(log, 4, &data, &size), BTRLOG_NOT_FOUND, it.name);
    CHECK(data == NULL);

    btrlog_scan *scan;
    OK(btrlog_scan_start(log, 1, 3, &scan));
    check_next(scan, 1, "one");
    check_next(scan, 2, "");
    check_next(scan, 0, "");
    btrlog_scan_free(scan);

    OK(btrlog_trim(log, 3, &lsn));
    CHECK(lsn == 3);
    FAILS(btrlog_read(log, 1, &data, &size), BTRLOG_TRIMMED, "trimmed");
    OK(btrlog_scan_start(log, 0, UINT64_MAX, &scan));
    btrlog_log_free(log);
    check_next(scan, 3, "three");
    check_next(scan, 0, "");
    check_next(scan, 0, "");
    bool is_complete;
    OK(btrlog_scan_is_complete(scan, &is_complete));
    CHECK(is_complete);
    btrlog_scan_free(scan);
    tear_down(&it);
}

static void a_log_is_created_once(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_log *log;
    FAILS(btrlog_create(it.client, it.name, NULL, &log), BTRLOG_CONFLICT, "exists");
    FAILS(btrlog_find(it.client, "missing", &log), BTRLOG_NOT_FOUND, "missing");
    commit(it.writer, "one");
    OK(btrlog_create_if_missing(it.client, it.name, NULL, &log));
    btrlog_scan *scan;
    OK(btrlog_scan_start(log, 0, UINT64_MAX, &scan));
    check_next(scan, 1, "one");
    btrlog_scan_free(scan);
    btrlog_log_free(log);
    tear_down(&it);
}

static void a_takeover_fences_unless_its_term_is_old(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_log *log = find_again(&it);
    btrlog_writer *second, *stale;
    uint64_t lsn;
    commit(it.writer, "one");
    OK(btrlog_confirm(it.writer));
    OK(btrlog_take_over(log, 7, &second));
    OK(btrlog_next_lsn(second, &lsn));
    CHECK(lsn == 2);
    FAILS(btrlog_confirm(it.writer), BTRLOG_FENCED, "fenced");
    FAILS(btrlog_take_over(it.log, 6, &stale), BTRLOG_FENCED, "term");
    CHECK(stale == NULL && commit(second, "two") == 2);
    btrlog_writer_free(second);
    btrlog_log_free(log);
    tear_down(&it);
}

static void *commit_ten_and_fail(void *writer) {
    for (int round = 0; round < 10; round++) commit(writer, "shared");
    CHECK(*btrlog_last_error() == '\0');
    FAILS(btrlog_sync(NULL, 1), BTRLOG_INVALID, "NULL");
    return NULL;
}

static void threads_share_a_writer_but_not_an_error(void) {
    struct fixture it = set_up(NULL, NULL);
    pthread_t threads[4];
    FAILS(btrlog_sync(it.writer, 99), BTRLOG_INVALID, "LSN 99");
    const char *error = btrlog_last_error();
    for (int at = 0; at < 4; at++) CHECK(pthread_create(&threads[at], NULL, commit_ten_and_fail, it.writer) == 0);
    for (int at = 0; at < 4; at++) CHECK(pthread_join(threads[at], NULL) == 0);
    CHECK(commit(it.writer, "last") == 41);
    tear_down(&it);
    CHECK(strstr(error, "LSN 99") != NULL);
}

void test_calls(void) {
    RUN(records_are_read_scanned_and_trimmed);
    RUN(a_log_is_created_once);
    RUN(a_takeover_fences_unless_its_term_is_old);
    RUN(threads_share_a_writer_but_not_an_error);
}
