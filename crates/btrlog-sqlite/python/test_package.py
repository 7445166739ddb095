"""The installed wheel. It needs BTRLOG_STORE, and `btrlog` on the PATH."""

import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
import unittest
import uuid

import btrlog_sqlite

LOAD = "import sqlite3, btrlog_sqlite, sys, os, time; btrlog_sqlite.load(sqlite3.connect(':memory:'))\n"


class Package(unittest.TestCase):
    def setUp(self):
        btrlog_sqlite.load(sqlite3.connect(":memory:"))
        self.home = self.enterContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.log = uuid.uuid4().hex
        self.uri = f"file:{self.home}/app.db?vfs=btrlog&log={self.log}&lease=500ms"

    def connect(self):
        db = sqlite3.connect(self.uri, uri=True, isolation_level=None, timeout=60)
        self.addCleanup(db.close)
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS t (v)")
        return db

    def logged(self):
        path = f"{self.home}/{uuid.uuid4().hex}.db"
        subprocess.run(["btrlog", "sqlite", "restore", self.log, "--copy", "--db", path], check=True)
        return [row[0] for row in sqlite3.connect(path).execute("SELECT v FROM t")]

    def start(self, code):
        script = LOAD + "db = sqlite3.connect(sys.argv[1], uri=True, isolation_level=None)\n" + code
        process = subprocess.Popen([sys.executable, "-c", script, self.uri], stdout=subprocess.PIPE, text=True)
        self.addCleanup(process.stdout.close)
        return process

    def test_commits_and_backups_into_the_database_are_logged(self):
        db = self.connect()
        db.execute("INSERT INTO t VALUES ('tea')")
        self.assertEqual(self.logged(), ["tea"])
        db.execute("PRAGMA journal_mode = DELETE")
        for page_size in (1024, 16384):
            source = sqlite3.connect(":memory:")
            source.executescript(f"PRAGMA page_size = {page_size}; CREATE TABLE t AS SELECT {page_size} AS v")
            source.backup(db)
            self.assertEqual(self.logged(), [page_size])

    def test_mistakes_are_explained(self):
        with self.assertRaisesRegex(ValueError, "without a log"):
            btrlog_sqlite.load(sqlite3.connect(f"{self.home}/plain.db"))
        with self.assertRaises(sqlite3.OperationalError):
            sqlite3.connect(self.uri + "&rol=replica", uri=True)
        self.assertIn('"rol" is unknown', btrlog_sqlite.last_error())

    def test_an_interrupt_gives_up_the_lease(self):
        process = self.start("try:\n print(flush=True); time.sleep(60)\nexcept KeyboardInterrupt:\n pass")
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.wait()
        self.assertFalse(json.loads(subprocess.check_output(["btrlog", "--json", "info", self.log]))["open"])

    def test_a_forked_worker_outlives_its_parent(self):
        process = self.start(
            "db.execute('CREATE TABLE t AS SELECT 1 AS v'); db.close()\n"
            "parent = os.getpid()\n"
            "if os.fork(): os._exit(0)\n"
            "while os.getppid() == parent: time.sleep(0.01)\n"
            "sqlite3.connect(sys.argv[1], uri=True).executescript('INSERT INTO t VALUES (2)'); print('done')"
        )
        self.assertEqual(process.stdout.read(), "done\n")
        process.wait()
        self.assertEqual(self.logged(), [1, 2])

    def test_a_connection_from_before_a_fork_is_refused(self):
        process = self.start(
            "db.execute('CREATE TABLE t AS SELECT 1 AS v')\n"
            "if os.fork(): os.wait(); db.execute('INSERT INTO t VALUES (3)'); sys.exit()\n"
            "try: db.execute('INSERT INTO t VALUES (2)')\n"
            "except sqlite3.Error: print(btrlog_sqlite.last_error())"
        )
        self.assertIn("before a fork", process.stdout.read())
        process.wait()
        self.assertEqual(self.logged(), [1, 3])
