// The C API of btrlog, a write-ahead log for cloud databases. SPDX-License-Identifier: MIT OR Apache-2.0
// cbindgen generates this file from crates/btrlog-c/src.
//
// Errors     Calls return BTRLOG_OK or a reason, and btrlog_last_error has the text. After a failure, results are NULL
//            or 0. A bug in the library is BTRLOG_ERROR, after which the client's handles may be good only for freeing.
// Arguments  Strings are UTF-8. No pointer may be NULL unless its call says so, and none is kept after the call.
// Ownership  Free each handle once, in any order, when no other call is using it. Freeing NULL does nothing.
// Threads    Threads may share any handle, but only one at a time may use a scan. Do not cancel a thread in a call.
// Signals    The library installs no handler, and its threads block signals, SIGPIPE too. A signal does not end a call.
//            No call is safe in a signal handler.
// fork       A child must connect for itself. Its parent's handles give BTRLOG_INVALID, and freeing them does nothing.
// LSNs       They number a log's records from 1, without gaps.
// Times      They are microseconds since 1970 in UTC, and 0 stands for none.
// Structs    Those that the library fills may gain fields at their end, so use them only through its pointers.

#ifndef BTRLOG_H
#define BTRLOG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The size of the largest record: 8 MiB.
#define BTRLOG_RECORD_SIZE_MAX 8388608

// The size of the largest batch, where each record counts 16 bytes more than it has: 16 MiB.
#define BTRLOG_BATCH_SIZE_MAX 16777216

// A connection to one store and its nodes. Its logs share one socket.
typedef struct btrlog_client btrlog_client;

// A log. Having one does not disturb its writer.
typedef struct btrlog_log btrlog_log;

// A log's committed records, in order. It reads ahead by up to about 100 MiB.
typedef struct btrlog_scan btrlog_scan;

// The one writer of a log.
typedef struct btrlog_writer btrlog_writer;

// One of the codes below, which are also the exit codes of the `btrlog` command. Treat any other as BTRLOG_ERROR.
typedef int btrlog_status;

// A name and a value, each of any bytes. Names may repeat, and the order is kept.
typedef struct {
  // In an append, it may be NULL if `name_size` is 0. It does not end with a NUL.
  const void *name;
  size_t name_size;
  // The same goes for this.
  const void *value;
  size_t value_size;
} btrlog_header;

// A record to append. Leave what you do not need at zero.
typedef struct {
  // It may be NULL if `size` is 0.
  const void *data;
  size_t size;
  // It may be NULL if `header_count` is 0. Headers count towards the record's 8 MiB, with 8 bytes more for each and
  // 4 for all.
  const btrlog_header *headers;
  size_t header_count;
  // With 0, the present. If the log's last record is later, it gets that record's time. One that is more than a day
  // ahead of this machine's clock is refused.
  uint64_t time_us;
} btrlog_new_record;

// A record that has been read. The library fills it.
typedef struct {
  uint64_t lsn;
  // It is not aligned.
  const void *data;
  size_t size;
  // NULL if there are none.
  const btrlog_header *headers;
  size_t header_count;
  // It never falls within a log. It is 0 for a record from before btrlog kept times.
  uint64_t time_us;
  // All records of one epoch are from one writer. It is 0 in mode chain.
  uint64_t epoch;
  // True for the last record of a batch, and for one that was appended by itself.
  bool ends_batch;
} btrlog_record;

// A log's state at one moment. The library fills it.
typedef struct {
  // The first record that has not been trimmed.
  uint64_t first_lsn;
  // The last record that is known to be committed.
  uint64_t committed_lsn;
  // The store has every record up to this one.
  uint64_t archived_lsn;
  // It rises with every new writer and every change of nodes.
  uint64_t epoch;
  // The highest that was given to a takeover.
  uint64_t term;
  // Whether it has a writer that has neither closed it nor been fenced. That writer may be dead.
  bool is_open;
  // False if a writer may have committed more than the nodes can confirm.
  bool is_complete;
  // How records become durable now. It differs from `mode` while the log has fallen back.
  const char *active_mode;
  // This and the fields up to `retain_size` are the options of btrlog_create.
  const char *mode;
  const char *fallback;
  const char *compression;
  uint64_t replicas;
  uint64_t write_quorum;
  uint64_t segment_size;
  uint64_t puts_in_flight;
  uint64_t puts_per_second;
  // 0 stands for none, here and in the next.
  uint64_t retain_age_s;
  uint64_t retain_size;
  // The length of the next two arrays, which are sorted by name.
  size_t hold_count;
  const char *const *hold_names;
  const uint64_t *hold_lsns;
  // The name of the lowest hold if it keeps records that retention would trim now, or else NULL.
  const char *blocking_hold;
  // The name of the writer that has it open, or NULL if there is none or it has no name.
  const char *holder_name;
  // NULL if that writer gave none.
  const char *holder_address;
  // 0 if it has no lease.
  uint64_t holder_lease_ms;
  // How long it has been silent, or -1 if that is not known.
  int64_t holder_silence_ms;
} btrlog_log_info;

// Done.
#define BTRLOG_OK 0

// Any other failure: report it.
#define BTRLOG_ERROR 1

// Correct the argument or option. Nothing has happened.
#define BTRLOG_INVALID 2

// The log or the record does not exist.
#define BTRLOG_NOT_FOUND 3

// The log exists already, has a writer, or is past the epoch that was given.
#define BTRLOG_CONFLICT 4

// Another writer has taken over, or this one has closed without the record: stop writing.
#define BTRLOG_FENCED 5

// Try again. After btrlog_sync or btrlog_poll the outcome is unknown: keep waiting, and never append the record again.
#define BTRLOG_UNAVAILABLE 6

// The record has been trimmed.
#define BTRLOG_TRIMMED 7

// Data is damaged or missing.
#define BTRLOG_CORRUPT 8

// Fix the key or the store's credentials. Otherwise like BTRLOG_UNAVAILABLE.
#define BTRLOG_UNAUTHORIZED 9

// The log's tenant is at one of its limits. Otherwise like BTRLOG_UNAVAILABLE.
#define BTRLOG_OVER_LIMIT 10

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed, and what to do. Never NULL, and valid until its next call fails.
const char *btrlog_last_error(void);

// `store` is a directory, or a file, s3, gs or az URL. Nothing is sent yet, so an outage shows in a later call.
//
// `options` is NULL, or an array of "name=value" strings that ends with NULL. The names are key_file, zone,
// timeout_ms, window_size, tail_size and datagram_size_max.
btrlog_status btrlog_connect(const char *store, const char *const *options, btrlog_client **client);

// The connection ends with the last of its logs, writers and scans.
void btrlog_client_free(btrlog_client *client);

// Creates a log, or fails with BTRLOG_CONFLICT. A name has up to 255 bytes.
//
// `options` is as for btrlog_connect. The names are mode, fallback, replicas, write_quorum, segment_size,
// puts_in_flight, puts_per_second, compression, retain_age_s and retain_size.
btrlog_status btrlog_create(const btrlog_client *client,
                            const char *name,
                            const char *const *options,
                            btrlog_log **log);

// Creates a log, or returns the one that exists, whatever its options.
btrlog_status btrlog_create_if_missing(const btrlog_client *client,
                                       const char *name,
                                       const char *const *options,
                                       btrlog_log **log);

// Finds a log, or fails with BTRLOG_NOT_FOUND.
btrlog_status btrlog_find(const btrlog_client *client, const char *name, btrlog_log **log);

// Drops the records below `before`, which must all be committed. `first` is the first LSN that is left, which is
// lower than `before` if a hold is in the way, or if `before` lies within a batch.
//
// While this client has a writer of the log, this is btrlog_writer_trim on the newest one.
btrlog_status btrlog_trim(const btrlog_log *log, uint64_t before, uint64_t *first);

// Frees the handle. The log stays.
void btrlog_log_free(btrlog_log *log);

// Becomes the log's writer. The last one can commit nothing more, and all that it did commit lies below
// btrlog_next_lsn. So may some records whose outcome it never learned.
//
// `term` is 0, unless the host numbers its leaders. If the log has seen a higher one, this fails with BTRLOG_FENCED
// and evicts nobody.
//
// The new writer has no lease. If the last one had one, this returns only when that is over.
btrlog_status btrlog_take_over(const btrlog_log *log, uint64_t term, btrlog_writer **writer);

// The LSN that the next record will get. It never waits.
btrlog_status btrlog_next_lsn(const btrlog_writer *writer, uint64_t *lsn);

// This record and all before it are durable. It never waits, and works after BTRLOG_FENCED too.
btrlog_status btrlog_committed_lsn(const btrlog_writer *writer, uint64_t *lsn);

// Copies a record and gives it its LSN. It waits only for room in the window, so the record is not durable yet.
// If it fails, nothing was appended. `data` may be NULL if `size` is 0.
btrlog_status btrlog_append(const btrlog_writer *writer, const void *data, size_t size, uint64_t *lsn);

// Waits until `lsn` and all records before it are durable.
btrlog_status btrlog_sync(const btrlog_writer *writer, uint64_t lsn);

// Like btrlog_append, but it never waits. If the window is full, it appends nothing and returns BTRLOG_OK with an
// `lsn` of 0: try again when the writer's descriptor is readable.
btrlog_status btrlog_try_append(const btrlog_writer *writer, const void *data, size_t size, uint64_t *lsn);

// A descriptor that is readable when btrlog_poll should be called: after an append, a commit or a failure, when a
// full window has room again, and sometimes for no reason. It suits poll and epoll, edge-triggered too.
//
// It belongs to the writer. Do not read or close it, and take it out of the event loop before freeing the writer.
// After a failure, `fd` is -1.
btrlog_status btrlog_writer_fd(const btrlog_writer *writer, int *fd);

// Clears the descriptor, sends what has been appended, and gives the last durable LSN. It never waits, and may be
// called at any time.
//
// It fails as btrlog_sync would, but sets `committed` even then. While the outcome is unknown the writer keeps trying,
// and the descriptor keeps working.
btrlog_status btrlog_poll(const btrlog_writer *writer, uint64_t *committed);

// Finds out whether this is still the log's writer, and fails with BTRLOG_FENCED if not. An idle writer without a lease
// does not otherwise learn of a takeover.
btrlog_status btrlog_confirm(const btrlog_writer *writer);

// Like btrlog_trim, but only while this is the log's writer. Otherwise it trims nothing, and fails with BTRLOG_FENCED.
btrlog_status btrlog_writer_trim(const btrlog_writer *writer, uint64_t before, uint64_t *first);

// Commits all that was appended, and puts the rest of the log in the store. If the store is down, it can be called
// again. The writer must still be freed.
btrlog_status btrlog_close(const btrlog_writer *writer);

// Without btrlog_close, this is like a crash: committed records are safe, and later ones may or may not survive.
// A writer with a lease gives the log up in the background, for as long as its connection lasts.
void btrlog_writer_free(btrlog_writer *writer);

// Becomes the log's writer, or fails with BTRLOG_CONFLICT if the last one has not closed it.
//
// `options` is as for btrlog_connect. The names are lease_ms, name, address, term and if_epoch. Unless `lease_ms` says
// otherwise, the writer has a lease of 3 s, which the library renews.
btrlog_status btrlog_open_with(const btrlog_log *log, const char *const *options, btrlog_writer **writer);

// Like btrlog_take_over, with the options of btrlog_open_with. If the log's epoch is no longer `if_epoch`, this fails
// with BTRLOG_CONFLICT and evicts nobody.
btrlog_status btrlog_take_over_with(const btrlog_log *log, const char *const *options, btrlog_writer **writer);

// Like btrlog_open_with, but it waits, through outages too, until the log is free or its holder's lease has run out.
// Of any number of standbys, one wins each time. A holder without a lease is never evicted.
//
// About every 20 ms, it calls `keep_waiting` with `context`, on the caller's thread. If that gives false, this returns
// BTRLOG_OK with a `writer` of NULL, after closing the log again if it had just won. The callback must return, and not
// throw or jump out. Both may be NULL.
btrlog_status btrlog_stand_by(const btrlog_log *log,
                              const char *const *options,
                              bool (*keep_waiting)(void *context),
                              void *context,
                              btrlog_writer **writer);

// Whether the writer's lease still holds, without I/O. Ask after reading the host's own state: if it does, no
// successor had acknowledged a write, so what was read is current. If not, which may pass, btrlog_confirm decides.
btrlog_status btrlog_has_lease(const btrlog_writer *writer, bool *has_lease);

// Waits for at most `timeout_ms`, which may be 0, until a writer with a lease has been fenced, has failed or has
// closed, and then fails with the reason, which after a close is BTRLOG_FENCED too. BTRLOG_OK says only that no such
// news has come, and not that the lease holds. Without a lease, this fails with BTRLOG_INVALID.
btrlog_status btrlog_await_loss(const btrlog_writer *writer, uint64_t timeout_ms);

// Like btrlog_append, for one or more records that are all in the log or none is, after any crash or takeover. They
// get consecutive LSNs that end with `last`, and commit together.
btrlog_status btrlog_append_batch(const btrlog_writer *writer,
                                  const btrlog_new_record *records,
                                  size_t count,
                                  uint64_t *last);

// Like btrlog_append_batch, but it never waits. If the window has no room for all, it appends nothing and returns
// BTRLOG_OK with a `last` of 0: try again when the writer's descriptor is readable.
btrlog_status btrlog_try_append_batch(const btrlog_writer *writer,
                                      const btrlog_new_record *records,
                                      size_t count,
                                      uint64_t *last);

// Copies one committed record. Give `data` to btrlog_data_free. An archived record costs a few requests and a block of
// up to 256 KiB, so use a scan for many.
btrlog_status btrlog_read(const btrlog_log *log, uint64_t lsn, void **data, size_t *size);

// Like btrlog_read, for a rollback: recent records come from the writer's memory, even before they commit.
btrlog_status btrlog_writer_read(const btrlog_writer *writer, uint64_t lsn, void **data, size_t *size);

// Frees what btrlog_read or btrlog_writer_read has given.
void btrlog_data_free(void *data);

// Like btrlog_read, with the record's headers, time and epoch. Give `record` to btrlog_record_free.
btrlog_status btrlog_read_record(const btrlog_log *log, uint64_t lsn, btrlog_record **record);

// The same for btrlog_writer_read.
btrlog_status btrlog_writer_read_record(const btrlog_writer *writer, uint64_t lsn, btrlog_record **record);

// Frees what btrlog_read_record or btrlog_writer_read_record has given, with its data and headers.
void btrlog_record_free(btrlog_record *record);

// The LSN of the first record whose time is `time_us` or later, or else the LSN that the next record will get.
// Records that are trimmed, or have no time, count as earlier.
btrlog_status btrlog_seek(const btrlog_log *log, uint64_t time_us, uint64_t *lsn);

// Starts to read at `from`, or with 0 at the first record that has not been trimmed. It ends before `until`, or with
// UINT64_MAX at the log's end. It gives every record that was acknowledged before this call, or fails.
btrlog_status btrlog_scan_start(const btrlog_log *log, uint64_t from, uint64_t until, btrlog_scan **scan);

// Like btrlog_scan_start, but content with the records that can be had now, such as those in the store while the
// nodes are down.
btrlog_status btrlog_scan_start_partial(const btrlog_log *log, uint64_t from, uint64_t until, btrlog_scan **scan);

// Like btrlog_scan_start, but the scan waits for records that are not committed yet, across changes of writer. With
// UINT64_MAX it never ends, so use btrlog_scan_wait in a program that must be able to stop.
btrlog_status btrlog_follow(const btrlog_log *log, uint64_t from, uint64_t until, btrlog_scan **scan);

// The next record, or at the end BTRLOG_OK with an `lsn` of 0. `data` belongs to the scan, is not aligned, and is
// valid until the next of these calls. No record is ever skipped: after BTRLOG_UNAVAILABLE, the next call tries it
// again, and any other failure is final.
btrlog_status btrlog_scan_next(btrlog_scan *scan, uint64_t *lsn, const void **data, size_t *size);

// Like btrlog_scan_next, with the record's headers, time and epoch. At the end, `record` is NULL. It belongs to the
// scan, and is valid until the next call of either.
btrlog_status btrlog_scan_next_record(btrlog_scan *scan, const btrlog_record **record);

// Waits for at most `timeout_ms`, which may be 0, until the next record or the end is here. If `is_ready` is true,
// the next btrlog_scan_next or btrlog_scan_next_record does not wait. It fails as they would, and takes no record.
btrlog_status btrlog_scan_wait(btrlog_scan *scan, uint64_t timeout_ms, bool *is_ready);

// At the end of a partial scan: false if it may have ended early, because another client's writer has the log open
// and its nodes are down or hold records that it has not confirmed.
btrlog_status btrlog_scan_is_complete(btrlog_scan *scan, bool *is_complete);

// Ends a scan, wherever it is.
void btrlog_scan_free(btrlog_scan *scan);

// Keeps `lsn` and all later records from being trimmed, by a call or by retention, until the hold is moved or
// released. A name has 1 to 64 bytes.
btrlog_status btrlog_hold(const btrlog_log *log, const char *name, uint64_t lsn);

// Removes a hold, if it exists.
btrlog_status btrlog_release(const btrlog_log *log, const char *name);

// Saves the first LSN that the consumer `name` has not dealt with. Unless `expiry_ms` is 0, it is forgotten if it is
// not saved again within that time. A name has 1 to 64 bytes, and a key needs only the right to read.
//
// This keeps no record from being trimmed; btrlog_hold does.
btrlog_status btrlog_save_consumer(const btrlog_log *log, const char *name, uint64_t next_lsn, uint64_t expiry_ms);

// Where a consumer goes on, or BTRLOG_OK with a `next_lsn` of 0 if it has not been saved, or has expired or been
// removed. A scan from 0 starts at the first record that is left.
btrlog_status btrlog_consumer(const btrlog_log *log, const char *name, uint64_t *next_lsn);

// Forgets a consumer, if it exists.
btrlog_status btrlog_remove_consumer(const btrlog_log *log, const char *name);

// Asks the store and the nodes about the log. Give `info` to btrlog_info_free.
btrlog_status btrlog_info(const btrlog_log *log, btrlog_log_info **info);

// Frees what btrlog_info has given, with its strings and arrays.
void btrlog_info_free(btrlog_log_info *info);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BTRLOG_H */
