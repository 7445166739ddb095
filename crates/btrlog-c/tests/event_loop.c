// The descriptor. These loops call btrlog_poll only when it is readable, so a lost wake-up fails them.

#include "support.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { RECORDS = 100 };

static bool is_readable(const btrlog_writer *writer, int timeout_ms) {
    struct pollfd watched = {.events = POLLIN};
    OK(btrlog_writer_fd(writer, &watched.fd));
    return poll(&watched, 1, timeout_ms) == 1;
}

static btrlog_status turn(const btrlog_writer *writer, uint64_t *committed) {
    CHECK(is_readable(writer, PATIENCE_MS));
    return btrlog_poll(writer, committed);
}

// The window takes a few records at a time, and the epoll is edge-triggered.
static void stream_through_a_small_window(const char *const *log_options) {
    struct fixture it = set_up(OPTIONS("window_size=1000", "tail_size=1024"), log_options);
    int fd, epoll = epoll_create1(0), refusals = 0;
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    OK(btrlog_writer_fd(it.writer, &fd));
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0);
    uint64_t appended = 0, committed = 0, lsn;
    while (committed < RECORDS) {
        CHECK(epoll_wait(epoll, &event, 1, PATIENCE_MS) == 1);
        while (appended < RECORDS) {
            uint64_t record[25] = {appended + 1};
            OK(btrlog_try_append(it.writer, record, sizeof record, &lsn));
            refusals += lsn == 0;
            if (lsn == 0) break;
            CHECK(lsn == ++appended);
        }
        OK(btrlog_poll(it.writer, &committed));
    }
    CHECK(refusals > 0);

    btrlog_scan *scan;
    const void *data;
    size_t size;
    OK(btrlog_scan_start(it.log, 0, UINT64_MAX, &scan));
    for (uint64_t expected = 1; expected <= RECORDS; expected++) {
        OK(btrlog_scan_next(scan, &lsn, &data, &size));
        CHECK(lsn == expected && size == 200 && memcmp(data, &expected, sizeof expected) == 0);
    }
    btrlog_scan_free(scan);
    close(epoll);
    tear_down(&it);
}

static void a_full_window_opens_again_in_every_mode(void) {
    stream_through_a_small_window(NULL);
    // Here, room also depends on segments reaching the store.
    stream_through_a_small_window(OPTIONS("mode=bucket", "segment_size=1024"));
    stream_through_a_small_window(OPTIONS("mode=chain"));
}

static void room_that_came_before_a_poll_is_announced(void) {
    struct fixture it = set_up(OPTIONS("window_size=1"), NULL);
    uint64_t lsn, committed;
    freeze_nodes();
    OK(btrlog_try_append(it.writer, "one", 3, &lsn));
    OK(btrlog_try_append(it.writer, "two", 3, &lsn));
    CHECK(lsn == 0);
    signal_nodes(SIGCONT);
    OK(btrlog_sync(it.writer, 1));
    OK(turn(it.writer, &committed));
    CHECK(committed == 1 && is_readable(it.writer, 0));
    OK(turn(it.writer, &committed));
    CHECK(!is_readable(it.writer, 0));
    tear_down(&it);
}

static void a_batch_waits_for_room_for_all_its_records(void) {
    struct fixture it = set_up(OPTIONS("window_size=1000"), NULL);
    static const char data[300];
    const btrlog_new_record batch[] = {{.data = data, .size = 300}, {.data = data, .size = 300}};
    uint64_t last, committed;
    OK(turn(it.writer, &committed));
    freeze_nodes();
    OK(btrlog_try_append_batch(it.writer, batch, 2, &last));
    CHECK(last == 2 && is_readable(it.writer, 0));
    // One of its records would fit.
    OK(btrlog_try_append_batch(it.writer, batch, 2, &last));
    CHECK(last == 0);
    signal_nodes(SIGCONT);
    while (last == 0) {
        OK(turn(it.writer, &committed));
        OK(btrlog_try_append_batch(it.writer, batch, 2, &last));
    }
    CHECK(last == 4);
    while (committed < last) {
        OK(turn(it.writer, &committed));
        CHECK(committed % 2 == 0);
    }
    // The blocking call wakes the loop too.
    OK(btrlog_append_batch(it.writer, batch, 2, &last));
    while (committed < last) OK(turn(it.writer, &committed));
    tear_down(&it);
}

static void an_append_makes_an_idle_descriptor_readable(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t lsn, committed;
    OK(turn(it.writer, &committed));
    CHECK(!is_readable(it.writer, 0));
    OK(btrlog_try_append(it.writer, "one", 3, &lsn));
    CHECK(is_readable(it.writer, 0));
    while (committed < lsn) OK(turn(it.writer, &committed));
    tear_down(&it);
}

static void *append_and_sometimes_sync(void *writer) {
    for (uint64_t lsn = 0; lsn < RECORDS;) {
        OK(btrlog_append(writer, "x", 1, &lsn));
        if (lsn % 3 == 0) OK(btrlog_sync(writer, lsn));
    }
    return NULL;
}

static void another_thread_may_append_and_read_the_socket(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t committed;
    pthread_t thread;
    OK(turn(it.writer, &committed));
    CHECK(committed == 0 && !is_readable(it.writer, 0));
    CHECK(pthread_create(&thread, NULL, append_and_sometimes_sync, it.writer) == 0);
    while (committed < RECORDS) OK(turn(it.writer, &committed));
    CHECK(pthread_join(thread, NULL) == 0);
    tear_down(&it);
}

static void an_outage_is_reported_and_outlasted(void) {
    struct fixture it = set_up(OPTIONS("timeout_ms=2000", "window_size=1"), NULL);
    uint64_t lsn, committed;
    btrlog_status status;
    commit(it.writer, "one");
    freeze_nodes();
    OK(btrlog_try_append(it.writer, "two", 3, &lsn));
    int turns = 0;
    do {
        OK(btrlog_try_append(it.writer, "three", 5, &lsn));
        status = turn(it.writer, &committed);
        // It looks 16 times in a timeout. Many more would be spinning.
        CHECK(lsn == 0 && committed == 1 && ++turns < 200);
    } while (status == BTRLOG_OK);
    FAILS(status, BTRLOG_UNAVAILABLE, "from LSN 2 on is unknown");
    signal_nodes(SIGCONT);
    while (status == BTRLOG_UNAVAILABLE) status = turn(it.writer, &committed);
    while (status == BTRLOG_OK && committed < 2) status = turn(it.writer, &committed);
    CHECK(status == BTRLOG_OK && committed == 2);
    tear_down(&it);
}

static void fencing_is_reported(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_log *log = find_again(&it);
    btrlog_writer *successor;
    uint64_t lsn, committed = 0;
    commit(it.writer, "one");
    OK(btrlog_take_over(log, 0, &successor));
    btrlog_status status = btrlog_try_append(it.writer, "two", 3, &lsn);
    if (status == BTRLOG_FENCED) status = btrlog_poll(it.writer, &committed);
    while (status == BTRLOG_OK) status = turn(it.writer, &committed);
    FAILS(status, BTRLOG_FENCED, it.name);
    CHECK(committed == 1);
    btrlog_writer_free(successor);
    btrlog_log_free(log);
    tear_down(&it);
}

void test_event_loop(void) {
    RUN(a_full_window_opens_again_in_every_mode);
    RUN(room_that_came_before_a_poll_is_announced);
    RUN(a_batch_waits_for_room_for_all_its_records);
    RUN(an_append_makes_an_idle_descriptor_readable);
    RUN(another_thread_may_append_and_read_the_socket);
    RUN(an_outage_is_reported_and_outlasted);
    RUN(fencing_is_reported);
}
