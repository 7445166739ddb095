//! Settings of a client and of a log.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use btrlog_proto::ErrorKind;
use btrlog_proto::format::name::check_label;
use btrlog_proto::format::settings::{self, Choices};
use btrlog_proto::limits::DATAGRAM_SIZES;
use btrlog_proto::runtime::Settings;

/// Settings of a client. The defaults suit most uses.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientOptions {
    settings: Settings,
    pub(crate) key_file: Option<PathBuf>,
}

impl ClientOptions {
    /// The file with this client's key, from `btrlog key issue`, for a cluster whose nodes have a secret. It is read
    /// again twice a second, so the key can be replaced while the client runs.
    pub fn key_file(self, path: impl Into<PathBuf>) -> Self {
        Self { key_file: Some(path.into()), ..self }
    }

    /// How long an operation waits without progress before it fails as unavailable. Default: 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { settings: Settings { timeout, ..self.settings }, ..self }
    }

    /// The largest UDP payload to send, from 1,024 to 65,507 bytes. The path's MTU lowers it. Default: 8,952.
    pub fn datagram_size_max(self, bytes: usize) -> Self {
        Self { settings: Settings { datagram_size_max: bytes, ..self.settings }, ..self }
    }

    /// How many bytes a writer may have appended but not committed before `append` waits. Default: 16 MiB.
    pub fn window_size(self, bytes: usize) -> Self {
        Self { settings: Settings { window_size: bytes, ..self.settings }, ..self }
    }

    /// How many bytes of committed records a writer keeps at most. They serve [`Writer::read`](crate::Writer::read),
    /// and let the writer close or change nodes without asking any. Default: 32 MiB, of which 1 MiB stays once the
    /// records are archived. In mode `bucket`, or with a fallback, it keeps all that are not in a segment yet, and
    /// `append` waits while those fill this much or two segments, whichever is more.
    pub fn tail_size(self, bytes: usize) -> Self {
        Self { settings: Settings { tail_size: bytes, ..self.settings }, ..self }
    }

    /// The zone that this process runs in. With it, a record is sent into each other zone once, and relayed there.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { settings: Settings { zone: Some(zone.into()), ..self.settings }, ..self }
    }

    /// The longest that an idle follower of a `bucket` or `chain` log waits before it asks the store again, from 1 ms
    /// to an hour. It asks sooner after news. Default: 200 ms.
    pub fn poll_interval(self, poll_interval: Duration) -> Self {
        Self { settings: Settings { poll_interval, ..self.settings }, ..self }
    }

    pub(crate) fn into_settings(self) -> btrlog_proto::Result<Settings> {
        let Settings { timeout, datagram_size_max: size, zone, poll_interval, .. } = &self.settings;
        if !(Duration::from_millis(1)..=Duration::from_secs(3600)).contains(poll_interval) {
            let message = format!("a poll interval of {poll_interval:?} is not possible: choose 1ms to 1h");
            return Err(ErrorKind::Invalid.because(message));
        }
        if timeout.is_zero() {
            return Err(
                ErrorKind::Invalid.because("a timeout of zero lets nothing finish: give a longer one, such as 30s")
            );
        }
        if !DATAGRAM_SIZES.contains(size) {
            let (least, most) = DATAGRAM_SIZES.into_inner();
            return Err(ErrorKind::Invalid
                .because(format!("datagrams of {size} bytes are not possible: choose {least} to {most}")));
        }
        zone.as_deref().map_or(Ok(()), |zone| check_label("zone", zone))?;
        Ok(self.settings)
    }
}

/// How a log's records become durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// On the disks of a quorum of log nodes.
    Quorum,
    /// In the store, with no nodes. One writer has several PUTs in flight.
    Bucket,
    /// In the store, with no nodes and no leader: any process may [append](crate::Log::append). The log takes one
    /// commit for each round trip to the store.
    Chain,
}

impl Mode {
    pub(crate) fn of(mode: settings::Mode) -> Mode {
        match mode {
            settings::Mode::Quorum => Mode::Quorum,
            settings::Mode::Bucket => Mode::Bucket,
            settings::Mode::Chain => Mode::Chain,
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Mode::Quorum => "quorum",
            Mode::Bucket => "bucket",
            Mode::Chain => "chain",
        })
    }
}

/// How a log's segments are stored. Readers need not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// As they are, which spares the processor if the records are compressed or encrypted already.
    None,
    /// With Zstandard, a block at a time. A block that does not shrink is stored as it is.
    Zstd,
}

impl Compression {
    pub(crate) fn of(compression: settings::Compression) -> Compression {
        match compression {
            settings::Compression::None => Compression::None,
            settings::Compression::Zstd => Compression::Zstd,
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Compression::None => "none",
            Compression::Zstd => "zstd",
        })
    }
}

/// Settings of a log. Those that are not named get their defaults in [`Client::create`](crate::Client::create), and
/// stay as they are in [`Log::configure`](crate::Log::configure).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LogOptions {
    choices: Choices,
    fallback: Option<Option<Mode>>,
}

impl LogOptions {
    /// Default: [`Quorum`](Mode::Quorum) if the store has any registered node, up or down, and
    /// [`Bucket`](Mode::Bucket) otherwise.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.choices.mode = Some(match mode {
            Mode::Quorum => settings::Mode::Quorum,
            Mode::Bucket => settings::Mode::Bucket,
            Mode::Chain => settings::Mode::Chain,
        });
        self
    }

    /// With [`Bucket`](Mode::Bucket), a writer that loses its quorum, even every node with its disk, loses nothing.
    /// It goes on at the store's speed, and returns to the nodes when there are some. Default: none.
    pub fn fallback(self, fallback: Option<Mode>) -> Self {
        Self { fallback: Some(fallback), ..self }
    }

    /// How many nodes get each record, from 1 to 9. Default: 3.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.choices.replicas = Some(replicas);
        self
    }

    /// How many of them must have synced a record for it to commit. Default: a majority, so 2 of 3 and 4 of 6.
    pub fn write_quorum(mut self, write_quorum: usize) -> Self {
        self.choices.write_quorum = Some(write_quorum);
        self
    }

    /// How many bytes of records go into one object in the store, before compression, from 1 KiB to 256 MiB. Default: 16 MiB.
    pub fn segment_size(mut self, bytes: u64) -> Self {
        self.choices.segment_size = Some(bytes);
        self
    }

    /// In mode `bucket`, how many commits may be on their way at once, from 1 to 64. Default: 4.
    pub fn puts_in_flight(mut self, puts: usize) -> Self {
        self.choices.puts_in_flight = Some(puts);
        self
    }

    /// In mode `bucket`, the highest rate of commits, from 1 to 100,000. Each is a PUT, so this bounds the bill.
    /// Records that wait share the next one. Default: 200.
    pub fn puts_per_second(mut self, puts: u32) -> Self {
        self.choices.puts_per_second = Some(puts);
        self
    }

    /// How many independent logs it consists of, from 1 to 1,024; see [`Log::shard`](crate::Log::shard). Default: 1.
    pub fn shards(mut self, shards: usize) -> Self {
        self.choices.shards = Some(shards);
        self
    }

    /// How new segments are stored. Default: [`Zstd`](Compression::Zstd).
    pub fn compression(mut self, compression: Compression) -> Self {
        self.choices.compression = Some(match compression {
            Compression::None => settings::Compression::None,
            Compression::Zstd => settings::Compression::Zstd,
        });
        self
    }

    /// Trims each segment once it and its last record are older than this, unless a [hold](crate::Log::hold) keeps it.
    /// So a record that is dated back counts from its arrival. The age is rounded up to a second. Default: none, which
    /// keeps all.
    ///
    /// The nodes and the log's writer see to it, and so does [`Log::tidy`](crate::Log::tidy).
    pub fn retain_age(mut self, age: Option<Duration>) -> Self {
        self.choices.retain_age = Some(age.map(|age| age.as_secs().saturating_add((age.subsec_nanos() > 0).into())));
        self
    }

    /// Like [`retain_age`](Self::retain_age), but trims the oldest segments for as long as the others take at least this
    /// many bytes in the store. With both, a segment goes when either says so. Each shard counts for itself.
    pub fn retain_size(mut self, bytes: Option<u64>) -> Self {
        self.choices.retain_size = Some(bytes);
        self
    }

    pub(crate) fn into_choices(self) -> btrlog_proto::Result<Choices> {
        if let Some(mode) = self.fallback.flatten().filter(|&mode| mode != Mode::Bucket) {
            return Err(ErrorKind::Invalid.because(format!("a log cannot fall back to mode {mode}: choose bucket")));
        }
        Ok(Choices { falls_back: self.fallback.map(|fallback| fallback.is_some()), ..self.choices })
    }
}
