//! The clients, and the record of all that they ask and are told.
//!
//! Each keeps to one server, whatever becomes of it, so a deposed primary is asked as eagerly as its successor.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use btrlog_linearizable::{Action, Answer, Request};
use btrlog_proto::Rng;

use crate::history::Event;
use crate::processes::SERVERS;

pub const PATIENCE: Duration = Duration::from_secs(90);
/// A replica that is paused must not keep the primary's clients from their work.
const REPLICA_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Clients {
    sockets: [PathBuf; SERVERS],
    /// Orders calls and answers exactly, as no clock does. It also gives each write its value.
    ticks: AtomicU64,
    /// In the order of their answers, roughly.
    events: Mutex<Vec<Event>>,
    /// The clients use the pair of this number and the next, so that each pair lives through two faults.
    pub round: AtomicUsize,
    pub is_over: AtomicBool,
}

/// A request that has been sent.
pub struct Call {
    stream: Option<UnixStream>,
    server: usize,
    request: Request,
    called: u64,
}

impl Clients {
    pub fn new(sockets: [PathBuf; SERVERS]) -> Clients {
        Clients { sockets, ticks: 1.into(), events: Mutex::default(), round: 0.into(), is_over: false.into() }
    }

    pub fn tick(&self) -> u64 {
        self.ticks.fetch_add(1, SeqCst)
    }

    pub fn events(&self) -> MutexGuard<'_, Vec<Event>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pairs(&self) -> [usize; 2] {
        let round = self.round.load(SeqCst);
        [round, round + 1]
    }

    /// It does not wait, even for a server that is paused.
    pub fn call(&self, server: usize, request: Request) -> Call {
        let called = self.tick();
        let stream = UnixStream::connect(&self.sockets[server]).ok();
        if let Some(mut stream) = stream.as_ref() {
            // A failure shows as a missing answer.
            let _ = stream.write_all(&serde_json::to_vec(&request).unwrap());
            let _ = stream.shutdown(Shutdown::Write);
        }
        Call { stream, server, request, called }
    }

    pub fn finish(&self, Call { stream, server, request, called }: Call) -> Answer {
        let timeout = if matches!(request.action, Action::GetAt { .. }) { REPLICA_TIMEOUT } else { PATIENCE };
        let answer = stream.map_or(Answer::Refused, |mut stream| {
            let mut bytes = Vec::new();
            let _ = stream.set_read_timeout(Some(timeout)).and_then(|()| stream.read_to_end(&mut bytes));
            serde_json::from_slice(&bytes).unwrap_or(Answer::Unknown)
        });
        let returned = self.tick();
        self.events().push(Event { called, returned, server, request, answer: answer.clone() });
        answer
    }

    pub fn ask(&self, server: usize, pair: usize, action: Action) -> Answer {
        self.finish(self.call(server, Request { pair, action }))
    }

    /// One client's life.
    pub fn work(&self, server: usize, mut rng: Rng) {
        while !self.is_over.load(SeqCst) {
            let (pair, key) = (self.pairs()[rng.below(2) as usize], rng.below(2) as usize);
            let ask = |action| self.ask(server, pair, action);
            let answer = match rng.below(8) {
                0 | 1 => ask(Action::Get { key }),
                2 => ask(Action::GetBoth),
                3 => ask(Action::Scan),
                4 | 5 => ask(Action::Put { key, value: self.tick() }),
                _ => match ask(Action::Get { key }) {
                    Answer::Saw(values) | Answer::Lagging(values) => {
                        ask(Action::Swap { key, expected: values[key].unwrap(), value: self.tick() })
                    }
                    answer => answer,
                },
            };
            // Right after a write is when a replica is most likely to be behind.
            if answer == Answer::Done && rng.below(8) == 0 {
                self.read_replica(server, (server + 1 + rng.below(SERVERS as u64 - 1) as usize) % SERVERS, pair);
            }
            let is_served = matches!(answer, Answer::Done | Answer::Saw(_));
            std::thread::sleep(rng.duration_below(Duration::from_millis(if is_served { 4 } else { 40 })));
        }
    }

    /// The two requests count as one read, which must see all that was acknowledged before the first.
    fn read_replica(&self, primary: usize, replica: usize, pair: usize) {
        let called = self.tick();
        if let Answer::Position(position) = self.ask(primary, pair, Action::Position) {
            self.finish(Call { called, ..self.call(replica, Request { pair, action: Action::GetAt { position } }) });
        }
    }
}
