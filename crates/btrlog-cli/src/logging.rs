//! A node's log on stderr. Lines pass through a bounded queue, so a reader that stalls costs lines and no commit.

use std::fmt::{Debug, Write as _};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::thread;

use clap::ValueEnum;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::output::{self, flush, printable};
use crate::output_queue::OutputQueue;

/// A longer message or field is cut.
const TEXT_CHARACTERS_MAX: usize = 4096;

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Level {
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
}

#[derive(Clone)]
struct Log {
    format: Format,
    queue: Arc<OutputQueue>,
}

/// Returns the count of dropped lines.
pub fn start(format: Format, level: Level) -> Arc<AtomicU64> {
    let log = LOG.get_or_init(|| Log { format, queue: output::guard_stderr(notice(format)) });
    let level = match level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    // Below warnings, the HTTP libraries print URLs and headers, which may hold credentials.
    let targets = Targets::new().with_default(level.min(tracing::Level::WARN)).with_target("btrlog", level);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(log.clone()).with(targets));
    if format == Format::Json {
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!(thread = thread::current().name(), "{panic}");
            flush();
        }));
    }
    log.queue.dropped.clone()
}

/// Prints the error that ends the process, whether or not it has a log.
pub fn fatal(message: &str, exit_code: u8) {
    let Some(log) = LOG.get() else { return output::note(format!("error: {message}")) };
    let message = &output::without_secrets(message);
    // The queue may be full, and this line must not be the one that is dropped.
    flush();
    log.send(match log.format {
        Format::Text => format!("error: {}\n", printable(message)),
        Format::Json => Line::new(message, [("exit_code", exit_code.into())]).render(log.format, tracing::Level::ERROR),
    });
}

fn notice(format: Format) -> impl Fn(u64) -> String {
    move |count| {
        Line::new("stderr did not take some lines", [("dropped", count.into())]).render(format, tracing::Level::WARN)
    }
}

impl Log {
    fn send(&self, line: String) {
        self.queue.queue_message(line.into());
    }
}

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = Line::new("", []);
        event.record(&mut line);
        self.send(line.render(self.format, *event.metadata().level()));
    }
}

struct Line {
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    fn new<const N: usize>(message: &str, fields: [(&'static str, Value); N]) -> Line {
        Line { message: message.into(), fields: fields.into() }
    }

    fn render(self, format: Format, level: tracing::Level) -> String {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        let mut text = match format {
            Format::Text => format!("{time} {level:>5} {}", printable(&self.message)),
            Format::Json => {
                let level = level.as_str().to_lowercase();
                let message = json(&self.message.into());
                format!(r#"{{"time":"{time}","level":"{level}","message":{message}"#)
            }
        };
        let is_word = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "-_./:".contains(c));
        for (name, value) in &self.fields {
            let _ = match (format, value.as_str()) {
                (Format::Text, Some(word)) if is_word(word) => write!(text, " {name}={word}"),
                (Format::Text, _) => write!(text, " {name}={}", json(value)),
                (Format::Json, _) => write!(text, r#","{name}":{}"#, json(value)),
            };
        }
        text + if format == Format::Json { "}\n" } else { "\n" }
    }
}

/// JSON itself lets the control characters from U+007F on through.
fn json(value: &Value) -> String {
    let spell = |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
    value.to_string().chars().map(spell).collect()
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        let text = output::without_secrets(value).chars().take(TEXT_CHARACTERS_MAX).collect();
        match field.name() {
            "message" => self.message = text,
            name => self.fields.push((name, Value::String(text))),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader};
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_name_cannot_forge_a_line_or_steer_a_terminal() {
        let name = "a\" b=1\n\x1b[31m\u{9b}";
        let [text, json] = [Format::Text, Format::Json]
            .map(|format| Line::new(name, [("log", name.into())]).render(format, tracing::Level::WARN));
        assert!(text.ends_with(concat!(r#"Z  WARN a" b=1\n\u{1b}[31m\u{9b} log="a\" b=1\n\u001b[31m\u009b""#, "\n")));
        assert!(!json.trim_end().contains(char::is_control), "{json}");
        let json: Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&json["level"], &json["message"], &json["log"]], ["warn", name, name]);
    }

    #[test]
    fn a_stalled_reader_blocks_nobody_and_is_told_what_it_missed() {
        const COUNT: u64 = 10_000;
        let (reader, writer) = io::pipe().unwrap();
        let log = Log { format: Format::Json, queue: OutputQueue::start(writer, notice(Format::Json)) };
        tracing::subscriber::with_default(tracing_subscriber::registry().with(log.clone()), || {
            (0..COUNT).for_each(|number| tracing::warn!(number, "{:1000}", ""));
        });
        let dropped = log.queue.dropped.load(Relaxed);
        assert!(dropped > 0);
        let (mut lines, mut seen, mut reported) = (BufReader::new(reader).lines(), 0, 0);
        while seen + reported < COUNT {
            let line: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
            seen += u64::from(line["number"].is_u64());
            reported += line["dropped"].as_u64().unwrap_or(0);
        }
        assert_eq!((seen, reported), (COUNT - dropped, dropped));
    }
}
