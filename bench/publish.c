/* publish.c - acknowledged publishes to a NATS JetStream stream on loopback.
 *
 *   cc -O2 -o publish publish.c
 *   publish PORT SUBJECT SECONDS INFLIGHT
 *
 * Keeps INFLIGHT publishes of 128 bytes outstanding on one connection, as a
 * client's asynchronous publish does. All that are due leave in one write. One
 * is done when the stream has acknowledged it with a sequence number; any other
 * answer fails the run. Prints one JSON line; the first 0.2 s are not measured.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <time.h>

#define CHECK(x) do { if (!(x)) { perror("publish: " #x); exit(1); } } while (0)

enum {
    RECORD = 128, MAX_INFLIGHT = 4096, MAX_SUBJECT = 32, MAX_FRAME = 256,
    MAX_ANSWER = 4096,
    MAX_US = 1 << 24, /* latency histogram, 1 us a bucket */
};

static uint32_t histogram[MAX_US];
/* By the number that ends a publish's reply subject. Zero while that number is free. */
static uint64_t sent_at[MAX_INFLIGHT];
static char in[1 << 16], out[MAX_INFLIGHT * MAX_FRAME], payload[RECORD + 1];
static size_t in_start, in_end, out_end;
static int server;

static uint64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000ull + t.tv_nsec;
}

static _Noreturn void fail(const char *what, const char *text) {
    fprintf(stderr, "publish: %s: %s\n", what, text);
    exit(1);
}

static void send_all(const char *bytes, size_t size) {
    for (ssize_t n; size; bytes += n, size -= n) CHECK((n = send(server, bytes, size, MSG_NOSIGNAL)) > 0);
}

/* The next line, without its ending. Before it waits for one, it sends the publishes that are due. */
static char *next_line(void) {
    char *end;
    while (!(end = memmem(in + in_start, in_end - in_start, "\r\n", 2))) {
        send_all(out, out_end);
        out_end = 0;
        in_end -= in_start;
        memmove(in, in + in_start, in_end);
        in_start = 0;
        if (in_end > MAX_ANSWER) fail("the server's answer is too long", "check the port");
        ssize_t n = recv(server, in + in_end, sizeof in - in_end, 0);
        if (n <= 0) fail("no answer", n ? "the server has been silent for 30 s" : "the server has hung up");
        in_end += n;
    }
    char *line = in + in_start;
    *end = 0;
    in_start = end + 2 - in;
    return line;
}

static void dial(int port) {
    static const char hello[] = "CONNECT {\"verbose\":false,\"pedantic\":false}\r\nSUB ack.* 1\r\n";
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct timeval patience = {.tv_sec = 30};
    int on = 1;
    CHECK((server = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
    CHECK(!setsockopt(server, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on));
    CHECK(!setsockopt(server, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience));
    CHECK(!connect(server, (struct sockaddr *)&address, sizeof address));
    send_all(hello, sizeof hello - 1);
}

static void publish(const char *subject, int number) {
    out_end += snprintf(out + out_end, MAX_FRAME, "PUB %s ack.%d %d\r\n%s\r\n", subject, number, RECORD, payload);
    sent_at[number] = now_ns();
}

/* Returns the number of the next publish that the stream acknowledges. */
static int next_ack(void) {
    for (;;) {
        const char *line = next_line();
        if (!strcmp(line, "PING")) {
            send_all("PONG\r\n", 6);
        } else if (!strncmp(line, "MSG ack.", 8)) {
            int number = atoi(line + 8);
            if (number < 0 || number >= MAX_INFLIGHT || !sent_at[number]) fail("an answer to no publish", line);
            /* The body is JSON on one line. A refusal has a sequence number too. */
            line = next_line();
            if (!strstr(line, "\"seq\"") || strstr(line, "\"error\"")) fail("a publish was refused", line);
            return number;
        } else if (strncmp(line, "INFO ", 5)) {
            fail("an unexpected answer", line);
        }
    }
}

static int percentile(uint64_t total, int pct) {
    uint64_t seen = 0;
    int us = 0;
    while ((seen += histogram[us]) <= total * pct / 100) us++;
    return us;
}

int main(int argc, char **argv) {
    double seconds = argc == 5 ? atof(argv[3]) : 0;
    int inflight = argc == 5 ? atoi(argv[4]) : 0;
    if (!(seconds > 0 && seconds <= 600) || inflight < 1 || inflight > MAX_INFLIGHT || strlen(argv[2]) > MAX_SUBJECT) {
        fprintf(stderr, "usage: publish PORT SUBJECT(<=%d bytes) SECONDS(<=600) INFLIGHT(1..%d)\n", MAX_SUBJECT, MAX_INFLIGHT);
        return 2;
    }
    for (int i = 0; i < RECORD; i++) payload[i] = 'a' + rand() % 26;
    dial(atoi(argv[1]));

    uint64_t acknowledged = 0, done = 0, start = now_ns() + 200000000, end = start + seconds * 1e9;
    for (int number = 0; number < inflight; number++) publish(argv[2], number);
    for (int open = inflight; open; acknowledged++) {
        int number = next_ack();
        uint64_t t = now_ns(), us = (t - sent_at[number] + 500) / 1000;
        sent_at[number] = 0;
        if (t >= end) {
            open--;
            continue;
        }
        if (t >= start) {
            histogram[us < MAX_US ? us : MAX_US - 1]++;
            done++;
        }
        publish(argv[2], number);
    }
    if (!done) fail("nothing was committed", "raise the seconds");
    printf("{\"p50_us\":%d,\"p99_us\":%d,\"ops_per_s\":%.0f,\"in_flight\":%d,\"acknowledged\":%llu,\"cpu_s\":%.3f}\n",
           percentile(done, 50), percentile(done, 99), done / seconds, inflight, (unsigned long long)acknowledged,
           (double)clock() / CLOCKS_PER_SEC);
    return 0;
}
