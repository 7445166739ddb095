// What C programs do and Rust programs seldom do: handle signals, leave SIGPIPE fatal, and fork.

#include "support.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int handled;
static pthread_t main_thread;

static void count(int signal) {
    (void)signal;
    handled++;
}

static void *interrupt_then_thaw(void *unused) {
    while (handled < 50) {
        CHECK(pthread_kill(main_thread, SIGUSR1) == 0);
        usleep(1000);
    }
    signal_nodes(SIGCONT);
    return unused;
}

static void a_signal_does_not_end_a_call(void) {
    struct fixture it = set_up(NULL, NULL);
    // Without SA_RESTART, so system calls fail with EINTR.
    CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count}, NULL) == 0);
    pthread_t thread;
    main_thread = pthread_self();
    freeze_nodes();
    CHECK(pthread_create(&thread, NULL, interrupt_then_thaw, NULL) == 0);
    CHECK(commit(it.writer, "one") == 1 && handled >= 50);
    CHECK(pthread_join(thread, NULL) == 0);
    tear_down(&it);
}

// Returns how many there were.
static int signal_other_threads(int signal) {
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads != NULL);
    int signalled = 0;
    for (const struct dirent *entry; (entry = readdir(threads)) != NULL;) {
        int thread = atoi(entry->d_name);
        if (thread > 0 && thread != getpid()) signalled += syscall(SYS_tgkill, getpid(), thread, signal) == 0;
    }
    closedir(threads);
    return signalled;
}

// A bucket whose server never answers, for the sake of the HTTP threads.
static btrlog_client *connect_to_silence(int listener) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    CHECK(bind(listener, (struct sockaddr *)&address, size) == 0 && listen(listener, 8) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &size) == 0);
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "http://127.0.0.1:%d", ntohs(address.sin_port));
    setenv("AWS_ENDPOINT_URL", endpoint, 1);
    setenv("AWS_ACCESS_KEY_ID", "dummy", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "dummy", 1);
    btrlog_client *client;
    OK(btrlog_connect("s3://bucket/wal", OPTIONS("timeout_ms=200"), &client));
    return client;
}

static void the_threads_of_the_library_take_no_signal(void) {
    CHECK(signal(SIGPIPE, SIG_DFL) != SIG_ERR);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    btrlog_client *cloud = connect_to_silence(listener);
    btrlog_log *log;
    FAILS(btrlog_find(cloud, "log", &log), BTRLOG_UNAVAILABLE, "log");
    struct fixture it = set_up(NULL, NULL);

    // Either would end the process. Each client has a helper and a store thread, and one has two for HTTP.
    CHECK(signal_other_threads(SIGPIPE) >= 6 && signal_other_threads(SIGTERM) >= 6);
    commit(it.writer, "one");
    OK(btrlog_close(it.writer));
    FAILS(btrlog_find(cloud, "log", &log), BTRLOG_UNAVAILABLE, "log");

    sigset_t blocked;
    CHECK(pthread_sigmask(SIG_BLOCK, NULL, &blocked) == 0);
    CHECK(!sigismember(&blocked, SIGPIPE) && !sigismember(&blocked, SIGTERM));
    btrlog_client_free(cloud);
    close(listener);
    tear_down(&it);
}

static void a_child_needs_its_own_client(void) {
    struct fixture it = set_up(NULL, NULL);
    uint64_t lsn;
    int report[2], status;
    OK(btrlog_append(it.writer, "one", 3, &lsn));
    CHECK(pipe(report) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        btrlog_log *log;
        FAILS(btrlog_append(it.writer, "twin", 4, &lsn), BTRLOG_INVALID, "fork");
        FAILS(btrlog_poll(it.writer, &lsn), BTRLOG_INVALID, "fork");
        FAILS(btrlog_trim(it.log, 1, &lsn), BTRLOG_INVALID, "fork");
        FAILS(btrlog_find(it.client, it.name, &log), BTRLOG_INVALID, "fork");
        tear_down(&it);
        struct fixture own = set_up(NULL, NULL);
        CHECK(commit(own.writer, "own") == 1 && write(report[1], "y", 1) == 1);
        // The parent kills it: at an exit, valgrind would report all that the vanished threads had.
        sleep(PATIENCE_MS / 1000);
        _exit(1);
    }
    char answer = 'n';
    close(report[1]);
    CHECK(read(report[0], &answer, 1) == 1 && answer == 'y');
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child);
    close(report[0]);
    CHECK(commit(it.writer, "two") == 2);
    tear_down(&it);
}

void test_host(void) {
    RUN(a_signal_does_not_end_a_call);
    RUN(the_threads_of_the_library_take_no_signal);
    RUN(a_child_needs_its_own_client);
}
