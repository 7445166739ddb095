// Workloads on the system's SQLite, through its C API. It prints one line of JSON.
//
// usage: sqlite EXTENSION URI SETUP_SQL WORKLOAD SECONDS [RATE]
//
//   setup    Only SETUP_SQL
//   commit   Commits of one row of 100 bytes into `t`, at most RATE a second
//   count    The same, printing the number of acknowledged commits after each, in place of the JSON
//   read     Reads of one random row of `t`, each a transaction
//   scan     Sums over 100 rows
//   follow   On a replica, the age of each new row when it is first read

#include <sqlite3.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES_MAX = 1 << 24 };

static sqlite3 *db;
static int64_t samples[SAMPLES_MAX];
static size_t count;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int check(int outcome) {
  if (outcome != SQLITE_OK && outcome != SQLITE_ROW && outcome != SQLITE_DONE) {
    fprintf(stderr, "error: %s\n", sqlite3_errmsg(db));
    exit(1);
  }
  return outcome;
}

static sqlite3_stmt *prepare(const char *sql) {
  sqlite3_stmt *statement;
  check(sqlite3_prepare_v2(db, sql, -1, &statement, NULL));
  return statement;
}

static int64_t ask(const char *sql) {
  sqlite3_stmt *statement = prepare(sql);
  check(sqlite3_step(statement));
  int64_t value = sqlite3_column_int64(statement, 0);
  check(sqlite3_finalize(statement));
  return value;
}

static void commit(int64_t end, double rate, int is_counting) {
  sqlite3_stmt *insert = prepare("INSERT INTO t (at, v) VALUES (?, randomblob(92))");
  for (int64_t due = now(); now() < end && count < SAMPLES_MAX; due += (int64_t)(1e9 / rate)) {
    struct timespec time = {due / 1000000000, due % 1000000000};
    if (due > now()) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
    int64_t start = now();
    sqlite3_bind_int64(insert, 1, start);
    check(sqlite3_step(insert));
    check(sqlite3_reset(insert));
    samples[count++] = now() - start;
    if (is_counting) {
      printf("%zu\n", count);
      fflush(stdout);
    }
  }
  sqlite3_finalize(insert);
}

static void read_rows(int64_t end, const char *sql) {
  int64_t rows = ask("SELECT max(k) FROM t");
  sqlite3_stmt *select = prepare(sql);
  for (int64_t start = now(), finish; start < end && count < SAMPLES_MAX; start = finish) {
    sqlite3_bind_int64(select, 1, 1 + random() % rows);
    while (check(sqlite3_step(select)) == SQLITE_ROW) continue;
    check(sqlite3_reset(select));
    finish = now();
    samples[count++] = finish - start;
  }
  sqlite3_finalize(select);
}

static void follow(int64_t end) {
  int64_t position = ask("PRAGMA btrlog_position"), last = ask("SELECT max(k) FROM t");
  sqlite3_stmt *select = prepare("SELECT k, at FROM t WHERE k > ?");
  while (now() < end) {
    char wait[64];
    snprintf(wait, sizeof wait, "PRAGMA btrlog_wait = %lld", (long long)position + 1);
    position = ask(wait);
    sqlite3_bind_int64(select, 1, last);
    while (check(sqlite3_step(select)) == SQLITE_ROW && count < SAMPLES_MAX) {
      last = sqlite3_column_int64(select, 0);
      samples[count++] = now() - sqlite3_column_int64(select, 1);
    }
    check(sqlite3_reset(select));
  }
  sqlite3_finalize(select);
}

static int compare(const void *left, const void *right) {
  int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
  return (a > b) - (a < b);
}

int main(int argc, char **argv) {
  if (argc < 6) {
    fprintf(stderr, "usage: sqlite EXTENSION URI SETUP_SQL WORKLOAD SECONDS [RATE]\n");
    return 2;
  }
  check(sqlite3_open(":memory:", &db));
  sqlite3_enable_load_extension(db, 1);
  check(sqlite3_exec(db, sqlite3_mprintf("SELECT load_extension(%Q)", argv[1]), NULL, NULL, NULL));
  sqlite3_close(db);
  check(sqlite3_open_v2(argv[2], &db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_URI, NULL));
  sqlite3_busy_timeout(db, 10000);
  check(sqlite3_exec(db, argv[3], NULL, NULL, NULL));

  const char *workload = argv[4];
  double seconds = atof(argv[5]), rate = argc > 6 ? atof(argv[6]) : 1e9;
  int64_t end = now() + (int64_t)(seconds * 1e9);
  if (!strcmp(workload, "commit") || !strcmp(workload, "count")) commit(end, rate, !strcmp(workload, "count"));
  if (!strcmp(workload, "read")) read_rows(end, "SELECT v FROM t WHERE k = ?");
  if (!strcmp(workload, "scan")) read_rows(end, "SELECT sum(length(v)) FROM t WHERE k BETWEEN ?1 AND ?1 + 99");
  if (!strcmp(workload, "follow")) follow(end);

  qsort(samples, count, sizeof *samples, compare);
  printf("{\"count\": %zu, \"ops_per_s\": %f, \"p50_us\": %f, \"p99_us\": %f}\n", count, count / seconds,
         samples[count / 2] / 1e3, samples[count * 99 / 100] / 1e3);
  return check(sqlite3_close(db));
}
