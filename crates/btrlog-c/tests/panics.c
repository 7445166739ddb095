// Real panics in the library as it ships: it panics if the clock fails, and this program has its
// own clock_gettime. That poisons the client's lock, so every later call panics too.

#include "support.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PANICS(call) FAILS(call, BTRLOG_ERROR, "btrlog panicked")

static _Thread_local bool clock_is_broken;

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!clock_is_broken) return (int)syscall(SYS_clock_gettime, clock, time);
    errno = EINVAL;
    return -1;
}

static void no_panic_crosses_the_boundary(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    btrlog_scan *scan, *second_scan;
    uint64_t lsn;
    void *data;
    const void *borrowed;
    size_t size;
    bool flag;
    const btrlog_new_record empty = {.size = 0};
    btrlog_record *record;
    const btrlog_record *borrowed_record;
    btrlog_log_info *info;
    struct pollfd watched = {.events = POLLIN};
    OK(btrlog_scan_start(it.log, 0, UINT64_MAX, &scan));
    OK(btrlog_writer_fd(it.writer, &watched.fd));
    commit(it.writer, "one");
    freeze_nodes();
    OK(btrlog_try_append(it.writer, "two", 3, &lsn));
    OK(btrlog_poll(it.writer, &lsn));

    clock_is_broken = true;
    PANICS(btrlog_connect(store(), NULL, &client));
    PANICS(btrlog_append(it.writer, "x", 1, &lsn));
    clock_is_broken = false;
    // An event loop that was waiting hears of it.
    CHECK(poll(&watched, 1, PATIENCE_MS) == 1);
    signal_nodes(SIGCONT);

    PANICS(btrlog_poll(it.writer, &lsn));
    PANICS(btrlog_create(it.client, "panic", NULL, &log));
    PANICS(btrlog_create_if_missing(it.client, "panic", NULL, &log));
    PANICS(btrlog_find(it.client, it.name, &log));
    PANICS(btrlog_trim(it.log, 1, &lsn));
    PANICS(btrlog_take_over(it.log, 0, &writer));
    PANICS(btrlog_open_with(it.log, NULL, &writer));
    PANICS(btrlog_take_over_with(it.log, NULL, &writer));
    PANICS(btrlog_stand_by(it.log, NULL, NULL, NULL, &writer));
    PANICS(btrlog_next_lsn(it.writer, &lsn));
    PANICS(btrlog_committed_lsn(it.writer, &lsn));
    PANICS(btrlog_try_append(it.writer, "x", 1, &lsn));
    PANICS(btrlog_sync(it.writer, 1));
    PANICS(btrlog_confirm(it.writer));
    PANICS(btrlog_close(it.writer));
    PANICS(btrlog_read(it.log, 1, &data, &size));
    PANICS(btrlog_writer_read(it.writer, 1, &data, &size));
    PANICS(btrlog_scan_start(it.log, 0, 9, &second_scan));
    PANICS(btrlog_scan_next(scan, &lsn, &borrowed, &size));
    PANICS(btrlog_scan_is_complete(scan, &flag));
    PANICS(btrlog_append_batch(it.writer, &empty, 1, &lsn));
    PANICS(btrlog_try_append_batch(it.writer, &empty, 1, &lsn));
    PANICS(btrlog_writer_trim(it.writer, 1, &lsn));
    PANICS(btrlog_read_record(it.log, 1, &record));
    PANICS(btrlog_writer_read_record(it.writer, 1, &record));
    PANICS(btrlog_seek(it.log, 1, &lsn));
    PANICS(btrlog_follow(it.log, 0, 9, &second_scan));
    PANICS(btrlog_scan_next_record(scan, &borrowed_record));
    PANICS(btrlog_scan_wait(scan, 0, &flag));
    PANICS(btrlog_hold(it.log, "a", 1));
    PANICS(btrlog_release(it.log, "a"));
    PANICS(btrlog_save_consumer(it.log, "a", 1, 0));
    PANICS(btrlog_consumer(it.log, "a", &lsn));
    PANICS(btrlog_remove_consumer(it.log, "a"));
    PANICS(btrlog_info(it.log, &info));
    btrlog_scan_free(scan);
    tear_down(&it);

    // A new client carries on.
    log = find_again(&it);
    OK(btrlog_take_over(log, 0, &writer));
    CHECK(commit(writer, "next") >= 2);
    btrlog_writer_free(writer);
    btrlog_log_free(log);
}

void test_panics(void) {
    // Each panic is reported there too, which would look like a failure.
    CHECK(freopen("/dev/null", "w", stderr) != NULL);
    RUN(no_panic_crosses_the_boundary);
}
