// Linked into SQLite's own test programs, which name plain files and delete them at will. It gives them the VFS
// `judge`: btrlog's, with a new log for each new file. JUDGE_EXTENSION names the extension.

#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { NAME_SIZE = 4096, NAMES_MAX = 1024 };

static sqlite3_vfs *btrlog;
static sqlite3_vfs judge;
static int is_default;

// A name must outlive its file, and SQLite's tests count what its allocator has left.
static char names[NAMES_MAX][NAME_SIZE];
static int name_count;

static int open_file(sqlite3_vfs *vfs, const char *path, sqlite3_file *file, int flags, int *opened_flags) {
  (void)vfs;
  if (!path || !(flags & SQLITE_OPEN_MAIN_DB)) return btrlog->xOpen(btrlog, path, file, flags, opened_flags);

  char *sidecar = sqlite3_mprintf("%s-btrlog", path);
  if (access(path, F_OK) != 0) {
    // Renaming it is quicker than removing it, and the directory is a temporary one.
    char *aside = sqlite3_mprintf("%s.%d.%d", sidecar, getpid(), name_count);
    rename(sidecar, aside);
    sqlite3_free(aside);
  }
  int is_new = access(sidecar, F_OK) != 0;
  sqlite3_free(sidecar);

  // A name has four zeros before it, and then its parameters, each ending in a zero.
  char *name = names[name_count++ % NAMES_MAX] + 4;
  int size = snprintf(name, NAME_SIZE / 2, "%s%clease%c300ms%cstale_reads%con%c", path, 0, 0, 0, 0, 0);
  if (is_new) size += sprintf(name + size, "log%cjudge-%d-%d%c", 0, getpid(), name_count, 0);
  for (int index = 0; sqlite3_uri_key(path, index); index++) {
    const char *key = sqlite3_uri_key(path, index);
    size += sprintf(name + size, "%.20s%c%.20s%c", key, 0, sqlite3_uri_parameter(path, key), 0);
  }
  name[size] = name[size + 1] = name[size + 2] = 0;
  return btrlog->xOpen(btrlog, name, file, flags, opened_flags);
}

// As SQLITE_EXTRA_INIT, this also covers the TCL tests' other processes, and the connections that they open unasked.
int judge_by_default(const char *unused) {
  (void)unused;
  is_default = 1;
  return btrlog ? sqlite3_vfs_register(&judge, 1) : SQLITE_OK;
}

__attribute__((constructor)) static void load(void) {
  sqlite3 *db;
  char *problem = NULL;
  sqlite3_open(":memory:", &db);
  sqlite3_enable_load_extension(db, 1);
  if (sqlite3_load_extension(db, getenv("JUDGE_EXTENSION"), NULL, &problem) != SQLITE_OK) {
    fprintf(stderr, "cannot load JUDGE_EXTENSION: %s\n", problem);
    exit(1);
  }
  sqlite3_close(db);
  btrlog = sqlite3_vfs_find("btrlog");
  judge = *btrlog;
  judge.zName = "judge";
  judge.xOpen = open_file;
  sqlite3_vfs_register(&judge, is_default);
}
