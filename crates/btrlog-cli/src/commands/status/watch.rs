//! Asking the same question again and again, for `status --watch`.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use btrlog::ErrorKind;
use serde_json::{Value, json};

use crate::failure::{Failure, Result};
use crate::options::Global;
use crate::{output, signals};

/// A round that takes longer is shown as waiting, so that an old view does not pass for the present.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

pub trait View: Send + 'static {
    /// It must be an object, since the time is added to it.
    fn json(&self) -> Value;
    fn print(&self) -> Result<()>;
}

enum Event<P> {
    Answer(Result<P>),
    Stop,
}

/// Runs until Ctrl-C or the end of stdout. `ask` has a thread of its own, since it waits while the store is down.
pub fn watch<P: View>(
    global: &Global,
    interval: Duration,
    mut ask: impl FnMut() -> Result<P> + Send + 'static,
) -> Result<()> {
    let (events, inbox) = mpsc::sync_channel(3);
    let (requests, requested) = mpsc::sync_channel(1);
    let [on_signal, on_close] = [events.clone(), events.clone()].map(|events| move || _ = events.send(Event::Stop));
    signals::on_stop(on_signal)?;
    output::when_closed(on_close);
    thread::spawn(move || requested.iter().try_for_each(|()| events.send(Event::Answer(ask())).ok()));

    let redraws = !global.json && io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
    let (mut asked_at, mut has_answered) = (None, false);
    for round in 0u64.. {
        let began = Instant::now();
        let since = *asked_at.get_or_insert_with(|| {
            let _ = requests.send(());
            began
        });
        let answer =
            match inbox.recv_timeout(if since == began { ANSWER_TIMEOUT } else { interval.max(ANSWER_TIMEOUT) }) {
                // Only an outage passes by itself. Anything else at the start is a mistake in the settings.
                Ok(Event::Answer(Err(failure))) if !has_answered && !failure.is(ErrorKind::Unavailable) => {
                    return Err(failure);
                }
                Ok(Event::Answer(answer)) => {
                    asked_at = None;
                    has_answered = has_answered || answer.is_ok();
                    answer
                }
                Err(RecvTimeoutError::Timeout) => {
                    let message = format!("the store has not answered for {} s", since.elapsed().as_secs());
                    Err(Failure::new(ErrorKind::Unavailable, message))
                }
                Ok(Event::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            };
        let lead = if redraws {
            CLEAR_SCREEN
        } else if round > 0 {
            "\n"
        } else {
            ""
        };
        if !show(global, lead, answer)?
            || asked_at.is_none() && !pause(&inbox, interval.saturating_sub(began.elapsed()))
        {
            break;
        }
    }
    Ok(())
}

/// Returns false on a request to stop, which is the only event while nothing is being asked.
fn pause<P>(inbox: &Receiver<Event<P>>, time: Duration) -> bool {
    matches!(inbox.recv_timeout(time), Err(RecvTimeoutError::Timeout))
}

/// Returns false if nobody reads stdout any more.
fn show(global: &Global, lead: &str, answer: Result<impl View>) -> Result<bool> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    if global.json {
        let mut json = answer.map_or_else(|failure| json!({ "error": failure.message }), |view| view.json());
        json["unix_ms"] = (now.as_millis() as u64).into();
        return output::write(format!("{json}\n").as_bytes());
    }
    let hours = now.as_secs() / 3600 % 24;
    let minutes = now.as_secs() / 60 % 60;
    let seconds = now.as_secs() % 60;
    let is_read = output::write(format!("{lead}{hours:02}:{minutes:02}:{seconds:02} UTC\n").as_bytes())?;
    match answer {
        Ok(view) => view.print()?,
        Err(failure) => output::line(output::printable(&format!("unknown: {}", failure.message)))?,
    }
    Ok(is_read)
}
