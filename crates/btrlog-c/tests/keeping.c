// What decides which records a log keeps, its consumers, and what it says about itself.

#include "support.h"

#include <unistd.h>

static void a_trim_stops_at_a_hold_and_cuts_no_batch(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t last, first;
    commit(it.writer, "one");
    commit(it.writer, "two");
    OK(btrlog_append_batch(it.writer, (btrlog_new_record[]){{.size = 0}, {.size = 0}}, 2, &last));
    OK(btrlog_sync(it.writer, last));
    OK(btrlog_hold(it.log, "replica", 2));
    OK(btrlog_writer_trim(it.writer, 4, &first));
    CHECK(first == 2);
    OK(btrlog_release(it.log, "replica"));
    OK(btrlog_release(it.log, "replica"));
    OK(btrlog_writer_trim(it.writer, 4, &first));
    CHECK(first == 3);
    FAILS(btrlog_hold(it.log, "late", 1), BTRLOG_TRIMMED, "trimmed");
    tear_down(&it);
}

static void a_fenced_writer_trims_nothing(void) {
    struct fixture it = set_up(NULL, NULL);
    btrlog_log *log = find_again(&it);
    btrlog_writer *successor;
    btrlog_log_info *info;
    uint64_t first;
    commit(it.writer, "one");
    commit(it.writer, "two");
    OK(btrlog_take_over(log, 7, &successor));
    FAILS(btrlog_writer_trim(it.writer, 2, &first), BTRLOG_FENCED, it.name);
    FAILS(btrlog_trim(it.log, 2, &first), BTRLOG_FENCED, it.name);
    OK(btrlog_info(log, &info));
    CHECK(info->first_lsn == 1 && info->committed_lsn == 2 && info->epoch == 2 && info->term == 7 && info->is_open);
    CHECK(strcmp(info->mode, "quorum") == 0 && strcmp(info->fallback, "none") == 0);
    CHECK(strcmp(info->compression, "zstd") == 0 && info->replicas == 3 && info->write_quorum == 2);
    CHECK(info->retain_age_s == 0 && info->retain_size == 0 && info->hold_count == 0 && info->blocking_hold == NULL);
    btrlog_info_free(info);
    btrlog_writer_free(successor);
    btrlog_log_free(log);
    tear_down(&it);
}

static void info_names_the_hold_in_the_way_of_retention(void) {
    struct fixture it = set_up(NULL, OPTIONS("mode=bucket", "compression=none", "retain_age_s=1", "puts_in_flight=5",
                                             "retain_size=1000000", "segment_size=1024", "puts_per_second=600"));
    static const char data[1024];
    uint64_t last;
    OK(btrlog_hold(it.log, "zürich", 1));
    OK(btrlog_hold(it.log, "backup", 1));
    for (int round = 0; round < 3; round++) {
        OK(btrlog_append_batch(it.writer, &(btrlog_new_record){.data = data, .size = 1024}, 1, &last));
        OK(btrlog_sync(it.writer, last));
    }
    OK(btrlog_hold(it.log, "backup", 3));
    OK(btrlog_close(it.writer));
    // Then all its records are too old.
    usleep(1100000);
    btrlog_log_info *info;
    OK(btrlog_info(it.log, &info));
    tear_down(&it);

    CHECK(info->first_lsn == 1 && info->committed_lsn == 3 && info->archived_lsn == 3);
    CHECK(!info->is_open && info->is_complete && strcmp(info->active_mode, "bucket") == 0);
    CHECK(strcmp(info->compression, "none") == 0 && info->retain_age_s == 1 && info->retain_size == 1000000);
    CHECK(info->segment_size == 1024 && info->puts_in_flight == 5 && info->puts_per_second == 600);
    CHECK(info->hold_count == 2 && strcmp(info->hold_names[0], "backup") == 0 && info->hold_lsns[0] == 3);
    CHECK(strcmp(info->hold_names[1], "zürich") == 0 && info->hold_lsns[1] == 1);
    CHECK(info->blocking_hold && strcmp(info->blocking_hold, "zürich") == 0);
    btrlog_info_free(info);
}

static uint64_t position(const btrlog_log *log, const char *name) {
    uint64_t lsn;
    OK(btrlog_consumer(log, name, &lsn));
    return lsn;
}

static void a_consumer_is_saved_removed_and_forgotten(void) {
    struct fixture it = set_up(NULL, OPTIONS("retain_age_s=none", "retain_size=none", "compression=zstd"));
    btrlog_log *log = find_again(&it);
    CHECK(position(log, "billing") == 0);
    OK(btrlog_save_consumer(it.log, "billing", 5, 0));
    OK(btrlog_save_consumer(it.log, "audit", 2, UINT64_MAX));
    OK(btrlog_save_consumer(it.log, "brief", 9, 1));
    for (int waited = 0; position(log, "brief") != 0; usleep(1000)) CHECK(++waited < PATIENCE_MS);
    CHECK(position(log, "billing") == 5);
    OK(btrlog_remove_consumer(it.log, "billing"));
    OK(btrlog_remove_consumer(it.log, "billing"));
    CHECK(position(log, "billing") == 0 && position(log, "audit") == 2);
    btrlog_log_free(log);
    tear_down(&it);
}

void test_keeping(void) {
    RUN(a_trim_stops_at_a_hold_and_cuts_no_batch);
    RUN(a_fenced_writer_trims_nothing);
    RUN(info_names_the_hold_in_the_way_of_retention);
    RUN(a_consumer_is_saved_removed_and_forgotten);
}
