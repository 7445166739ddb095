// Leases and standbys, in both modes.

#include "support.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

static const char *mode;

// A log that nobody holds.
static struct fixture set_up_free(void) {
    struct fixture it = set_up(NULL, OPTIONS(mode));
    OK(btrlog_close(it.writer));
    btrlog_writer_free(it.writer);
    it.writer = NULL;
    return it;
}

static bool count_down(void *calls) { return --*(int *)calls > 0; }

struct standby {
    btrlog_log *log;
    btrlog_writer *writer;
    atomic_bool is_waiting;
};

static bool report_waiting(void *standby) {
    ((struct standby *)standby)->is_waiting = true;
    return true;
}

static void *stand_by(void *standby) {
    struct standby *it = standby;
    OK(btrlog_stand_by(it->log, OPTIONS("name=second"), report_waiting, it, &it->writer));
    return NULL;
}

static void a_standby_waits_until_it_is_cancelled_or_the_holder_closes(void) {
    struct fixture it = set_up_free();
    struct standby second = {.log = find_again(&it)};
    btrlog_log_info *info;
    btrlog_writer *refused;
    pthread_t thread;
    bool has_lease = false;
    int calls = 3;
    OK(btrlog_info(it.log, &info));
    CHECK(!info->holder_name && !info->holder_address && info->holder_lease_ms == 0 && info->holder_silence_ms == -1);
    btrlog_info_free(info);

    // This lease outlasts the test's patience, so only the close can hand over.
    OK(btrlog_open_with(it.log, OPTIONS("lease_ms=3600000", "name=zürich=1", "address=a:80", "term=0"), &it.writer));
    commit(it.writer, "one");
    for (int waited = 0; !has_lease; usleep(1000)) {
        OK(btrlog_has_lease(it.writer, &has_lease));
        CHECK(++waited < PATIENCE_MS);
    }
    OK(btrlog_await_loss(it.writer, 0));
    OK(btrlog_info(second.log, &info));
    CHECK(strcmp(info->holder_name, "zürich=1") == 0 && strcmp(info->holder_address, "a:80") == 0);
    CHECK(info->holder_lease_ms == 3600000 && info->holder_silence_ms < 3600000);
    btrlog_info_free(info);
    FAILS(btrlog_open_with(second.log, NULL, &refused), BTRLOG_CONFLICT, "btrlog_take_over");
    OK(btrlog_stand_by(second.log, NULL, count_down, &calls, &refused));
    CHECK(refused == NULL && calls == 0);

    CHECK(pthread_create(&thread, NULL, stand_by, &second) == 0);
    for (int waited = 0; !second.is_waiting; usleep(1000)) CHECK(++waited < PATIENCE_MS);
    CHECK(commit(it.writer, "two") == 2);
    OK(btrlog_close(it.writer));
    CHECK(pthread_join(thread, NULL) == 0 && commit(second.writer, "three") == 3);
    OK(btrlog_has_lease(it.writer, &has_lease));
    CHECK(!has_lease);
    FAILS(btrlog_await_loss(it.writer, UINT64_MAX), BTRLOG_FENCED, "closed");
    OK(btrlog_info(it.log, &info));
    CHECK(strcmp(info->holder_name, "second") == 0 && !info->holder_address && info->holder_lease_ms == 3000);
    btrlog_info_free(info);
    OK(btrlog_close(second.writer));
    btrlog_writer_free(second.writer);
    btrlog_log_free(second.log);
    tear_down(&it);
}

static void an_idle_holder_hears_of_a_takeover_whose_epoch_is_right(void) {
    struct fixture it = set_up_free();
    btrlog_log *log = find_again(&it);
    btrlog_log_info *info;
    btrlog_writer *second;
    bool has_lease;
    char condition[64];
    OK(btrlog_stand_by(it.log, OPTIONS("lease_ms=300"), NULL, NULL, &it.writer));
    FAILS(btrlog_take_over_with(log, OPTIONS("if_epoch=1"), &second), BTRLOG_CONFLICT, "epoch");
    CHECK(second == NULL && commit(it.writer, "one") == 1);
    OK(btrlog_confirm(it.writer));

    OK(btrlog_info(log, &info));
    snprintf(condition, sizeof condition, "if_epoch=%llu", (unsigned long long)info->epoch);
    btrlog_info_free(info);
    OK(btrlog_take_over_with(log, OPTIONS(condition, "lease_ms=none", "term=7"), &second));
    OK(btrlog_has_lease(it.writer, &has_lease));
    CHECK(!has_lease);
    FAILS(btrlog_await_loss(it.writer, PATIENCE_MS), BTRLOG_FENCED, it.name);
    FAILS(btrlog_confirm(it.writer), BTRLOG_FENCED, it.name);
    FAILS(btrlog_await_loss(second, PATIENCE_MS), BTRLOG_INVALID, "lease");
    OK(btrlog_info(log, &info));
    CHECK(info->term == 7 && info->holder_lease_ms == 0);
    btrlog_info_free(info);
    btrlog_writer_free(second);
    btrlog_log_free(log);
    tear_down(&it);
}

static void bad_options_of_a_writer_evict_nobody(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_writer *writer;
    btrlog_log *chain;
    FAILS(btrlog_take_over_with(it.log, OPTIONS("lease_ms=3s"), &writer), BTRLOG_INVALID, "no unit");
    FAILS(btrlog_take_over_with(it.log, OPTIONS("lease_ms=0"), &writer), BTRLOG_INVALID, "lease");
    FAILS(btrlog_take_over_with(it.log, OPTIONS("name=a\nb"), &writer), BTRLOG_INVALID, "name");
    FAILS(btrlog_take_over_with(it.log, OPTIONS("address="), &writer), BTRLOG_INVALID, "address");
    FAILS(btrlog_stand_by(it.log, OPTIONS("lease=3000"), NULL, NULL, &writer), BTRLOG_INVALID, "choose from lease_ms");
    CHECK(commit(it.writer, "one") == 1);
    OK(btrlog_create_if_missing(it.client, "chain-for-leases", OPTIONS("mode=chain"), &chain));
    FAILS(btrlog_stand_by(chain, NULL, NULL, NULL, &writer), BTRLOG_INVALID, "chain");
    btrlog_log_free(chain);
    tear_down(&it);
}

void test_leases(void) {
    static const char *const modes[] = {"mode=quorum", "mode=bucket"};
    for (int at = 0; at < 2; at++) {
        mode = modes[at];
        RUN(a_standby_waits_until_it_is_cancelled_or_the_holder_closes);
        RUN(an_idle_holder_hears_of_a_takeover_whose_epoch_is_right);
    }
    RUN(bad_options_of_a_writer_evict_nobody);
}
