//! A database that stands by, and answers whoever asks. It leaves every check of its lease to the engine.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::Duration;

use btrlog::ClientOptions;
use btrlog::blocking::Client;
use btrlog_kv::internal::{OptionsExt, Tuning};
use btrlog_kv::{Db, Error, ErrorKind, Options, Result};
use btrlog_linearizable::{Action, Answer, LEASE, LOG, Request, Values};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a deposed database is still asked, before it is opened again.
const LINGER: Duration = Duration::from_millis(200);
const POSITION_TIMEOUT: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Server {
    db: RwLock<Option<Db>>,
    /// It stays true when the database is deposed.
    was_primary: AtomicBool,
    /// A `Close` or a `TakeOver`, and the connection that waits for it to be done.
    order: Mutex<Option<(Action, UnixStream)>>,
}

pub fn run(store: &str, directory: &str, socket: &str) -> Result<(), Box<dyn std::error::Error>> {
    let log = Client::connect_with(store, ClientOptions::default().poll_interval(POLL_INTERVAL))?.log(LOG)?;
    // Small sizes bring checkpoints, snapshots and trims into every few rounds.
    let tuning = Tuning { snapshot_after: 16 << 10, ..Tuning::default() };
    let options = Options::default().log(log).lease(LEASE).cache_size(4 << 20).checkpoint_size(16 << 10).tuning(tuning);
    let server: &Server = Box::leak(Box::default());
    let listener = UnixListener::bind(socket)?;
    thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(thread::spawn(move || server.talk(it)))));
    println!("ready");
    loop {
        match server.attend(&options, directory) {
            Err(error) if !is_expected(&error) && error.kind() != ErrorKind::Trimmed => return Err(error.into()),
            _ => {}
        }
    }
}

impl Server {
    /// Opens the database, and serves it until it has stopped or an order has come.
    fn attend(&self, options: &Options, directory: &str) -> Result<()> {
        let order = self.order.lock().unwrap().take();
        let opened = match order {
            Some((Action::TakeOver, _)) => options.take_over(directory),
            Some(_) => {
                // Another server should win.
                thread::sleep(LINGER);
                options.open_replica(directory)
            }
            None => options.open_replica(directory),
        };
        order.into_iter().for_each(|(_, it)| reply(it, if opened.is_ok() { Answer::Done } else { Answer::Refused }));
        self.was_primary.store(false, SeqCst);
        *self.db.write().unwrap() = Some(opened?);
        let served = self.stand_by(self.db.read().unwrap().as_ref().expect("it is open"));
        let db = self.db.write().unwrap().take().expect("it is open");
        served.and(db.close())
    }

    fn stand_by(&self, db: &Db) -> Result<()> {
        let has_no_order = || self.order.lock().unwrap().is_none();
        self.was_primary.store(db.stand_by_while(has_no_order)?, SeqCst);
        while has_no_order() {
            if let Some(error) = db.lost_timeout(POLL_INTERVAL) {
                thread::sleep(LINGER);
                return Err(error);
            }
        }
        Ok(())
    }

    fn talk(&self, mut stream: UnixStream) {
        let mut bytes = Vec::new();
        let Some(request) = stream.read_to_end(&mut bytes).ok().and_then(|_| serde_json::from_slice(&bytes).ok())
        else {
            return;
        };
        match request {
            Request { action: action @ (Action::Close | Action::TakeOver), .. } => {
                *self.order.lock().unwrap() = Some((action, stream));
            }
            request => reply(stream, self.answer(request)),
        }
    }

    fn answer(&self, request: Request) -> Answer {
        let db = self.db.read().unwrap();
        let Some(db) = &*db else { return Answer::Refused };
        let is_primary = self.was_primary.load(SeqCst) || db.is_primary();
        let may_write = matches!(request.action, Action::Put { .. } | Action::Swap { .. });
        match perform(db, request, is_primary) {
            Ok(answer) => answer,
            Err(error) if error.kind() == ErrorKind::Invalid && may_write && !is_primary => Answer::Refused,
            Err(error) if !is_expected(&error) => Answer::Broken(format!("{error:?}")),
            Err(error) if may_write && error.needs_reopen() => Answer::Unknown,
            Err(error) if is_primary && error.kind() != ErrorKind::Conflict => Answer::Deposed,
            Err(_) => Answer::Refused,
        }
    }
}

fn perform(db: &Db, Request { pair, action }: Request, is_primary: bool) -> Result<Answer> {
    let names = [0, 1].map(|key| format!("{pair}/{key}"));
    let saw = if is_primary { Answer::Saw } else { Answer::Lagging };
    let get_both = || -> Result<Values> {
        let view = db.begin_read()?;
        Ok([Some(decode(view.get(&names[0])?)), Some(decode(view.get(&names[1])?))])
    };
    let only = |key, value| [0, 1].map(|index| (index == key).then_some(value));
    Ok(match action {
        Action::Get { key } => saw(only(key, decode(db.get(&names[key])?))),
        Action::GetBoth => saw(get_both()?),
        Action::Scan => {
            let mut values = [Some(0); 2];
            for entry in db.prefix(format!("{pair}/")) {
                let entry = entry?;
                values[usize::from(entry.key() == names[1].as_bytes())] = Some(decode(Some(entry.value().into())));
            }
            saw(values)
        }
        Action::Put { key, value } => db.put(&names[key], value.to_le_bytes()).map(|()| Answer::Done)?,
        Action::Swap { key, expected, value } => db.transact(|transaction| {
            let found = decode(transaction.get(&names[key])?);
            if found != expected {
                return Ok(saw(only(key, found)));
            }
            names.iter().try_for_each(|name| transaction.put(name, value.to_le_bytes()))?;
            Ok(Answer::Done)
        })?,
        // The read shows that no successor has acknowledged what this position would miss.
        Action::Position if is_primary => Answer::Position(db.get(&names[0]).and_then(|_| db.position())?),
        Action::GetAt { position } if db.wait_for(position, POSITION_TIMEOUT)? => Answer::Saw(get_both()?),
        Action::Position | Action::GetAt { .. } | Action::Close | Action::TakeOver => Answer::Refused,
    })
}

fn is_expected(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Fenced | ErrorKind::Unavailable | ErrorKind::Conflict)
}

fn decode(value: Option<Vec<u8>>) -> u64 {
    value.map_or(0, |bytes| u64::from_le_bytes(bytes.try_into().expect("a value has 8 bytes")))
}

fn reply(mut stream: UnixStream, answer: Answer) {
    // The client may have given up.
    let _ = stream.write_all(&serde_json::to_vec(&answer).expect("it is plain data"));
}
