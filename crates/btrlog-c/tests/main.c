#include "support.h"

#include <glob.h>
#include <signal.h>
#include <unistd.h>

void check(bool is_so, const char *what, const char *file, int line) {
    if (is_so) return;
    printf("%s:%d: failed: %s\nlast error: %s\n", file, line, what, btrlog_last_error());
    exit(1);
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    check(value != NULL, name, __FILE__, __LINE__);
    return value;
}

const char *store(void) { return variable("BTRLOG_STORE"); }

struct fixture set_up(const char *const *client_options, const char *const *log_options) {
    static int count;
    struct fixture it;
    snprintf(it.name, sizeof it.name, "tëst/%d/%d", (int)getpid(), ++count);
    OK(btrlog_connect(store(), client_options, &it.client));
    OK(btrlog_create(it.client, it.name, log_options ? log_options : OPTIONS("mode=quorum"), &it.log));
    OK(btrlog_take_over(it.log, 0, &it.writer));
    return it;
}

void tear_down(struct fixture *fixture) {
    // The client goes first, since any order is allowed.
    btrlog_client_free(fixture->client);
    btrlog_log_free(fixture->log);
    btrlog_writer_free(fixture->writer);
}

btrlog_log *find_again(const struct fixture *fixture) {
    btrlog_client *client;
    btrlog_log *log;
    OK(btrlog_connect(store(), NULL, &client));
    OK(btrlog_find(client, fixture->name, &log));
    btrlog_client_free(client);
    return log;
}

uint64_t commit(const btrlog_writer *writer, const char *text) {
    uint64_t lsn;
    OK(btrlog_append(writer, text, strlen(text), &lsn));
    OK(btrlog_sync(writer, lsn));
    return lsn;
}

static int node(int index) {
    int pids[3];
    CHECK(sscanf(variable("BTRLOG_TEST_NODES"), "%d %d %d", &pids[0], &pids[1], &pids[2]) == 3 && pids[index] > 1);
    return pids[index];
}

void signal_nodes(int signal) {
    for (int index = 0; index < 3; index++) CHECK(kill(node(index), signal) == 0);
}

static bool is_running(const char *stat_path) {
    FILE *file = fopen(stat_path, "r");
    if (!file) return false;
    char state = 'T';
    bool is_read = fscanf(file, "%*d (%*[^)]) %c", &state) == 1;
    fclose(file);
    return is_read && state != 'T';
}

void freeze_nodes(void) {
    signal_nodes(SIGSTOP);
    for (int index = 0; index < 3; index++) {
        char pattern[64];
        glob_t threads;
        snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", node(index));
        CHECK(glob(pattern, 0, NULL, &threads) == 0);
        for (size_t at = 0; at < threads.gl_pathc; at++) {
            for (int waited = 0; is_running(threads.gl_pathv[at]); usleep(1000)) CHECK(++waited < PATIENCE_MS);
        }
        globfree(&threads);
    }
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    test_calls();
    test_records();
    test_keeping();
    test_leases();
    test_arguments();
    test_event_loop();
    test_host();
    test_panics();
    return 0;
}
