// What the C tests share. They run under `.ci/check-c`, which starts three nodes.

#ifndef SUPPORT_H
#define SUPPORT_H

#define _GNU_SOURCE

#include <btrlog.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Only ever reached by a test that fails.
#define PATIENCE_MS 60000

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == BTRLOG_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(btrlog_last_error(), words))
#define OPTIONS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define RUN(test) (printf("test %s\n", #test), test())

struct fixture {
    btrlog_client *client;
    btrlog_log *log;
    btrlog_writer *writer;
    char name[64];
};

void check(bool is_so, const char *what, const char *file, int line);
const char *store(void);
// A new log with a writer. Without a mode, it is on the nodes.
struct fixture set_up(const char *const *client_options, const char *const *log_options);
void tear_down(struct fixture *fixture);
// Another client's view of the fixture's log.
btrlog_log *find_again(const struct fixture *fixture);
uint64_t commit(const btrlog_writer *writer, const char *text);
void signal_nodes(int signal);
// Returns once no thread of any node runs.
void freeze_nodes(void);

void test_calls(void);
void test_records(void);
void test_keeping(void);
void test_leases(void);
void test_arguments(void);
void test_event_loop(void);
void test_host(void);
void test_panics(void);

#endif
