//! The commands that a standby or `pg_receivewal` gives.

use crate::Position;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Identify,
    Show(String),
    History(u32),
    /// There are no slots, since retention goes by what a standby reports. One that asks for a slot is let go on.
    CreateSlot(String),
    DropSlot,
    Start {
        start: Position,
        timeline: Option<u32>,
    },
}

impl Command {
    pub fn parse(text: &str) -> Option<Command> {
        let text = text.trim().trim_end_matches(';').to_ascii_lowercase();
        let words: Vec<_> = text.split_whitespace().map(|word| word.trim_matches('"')).collect();
        match words[..] {
            ["identify_system"] => Some(Command::Identify),
            ["show", name] => Some(Command::Show(name.into())),
            ["timeline_history", id] => id.parse().ok().map(Command::History),
            ["create_replication_slot", name, ..] if words.contains(&"physical") => {
                Some(Command::CreateSlot(name.into()))
            }
            ["drop_replication_slot", _, ..] => Some(Command::DropSlot),
            ["start_replication", "slot", _, ref rest @ ..] | ["start_replication", ref rest @ ..] => {
                match *rest.strip_prefix(&["physical"]).unwrap_or(rest) {
                    [start] => Some(Command::Start { start: start.parse().ok()?, timeline: None }),
                    [start, "timeline", id] => {
                        Some(Command::Start { start: start.parse().ok()?, timeline: Some(id.parse().ok()?) })
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

#[test]
fn commands_are_read_as_each_client_spells_them() {
    let start = |timeline| Some(Command::Start { start: Position(0x1_0A00_0000), timeline });
    for (text, command) in [
        ("IDENTIFY_SYSTEM;", Some(Command::Identify)),
        ("SHOW wal_segment_size", Some(Command::Show("wal_segment_size".into()))),
        ("TIMELINE_HISTORY 12", Some(Command::History(12))),
        ("START_REPLICATION 1/A000000 TIMELINE 3", start(Some(3))),
        ("START_REPLICATION SLOT \"one\" 1/0A000000 TIMELINE 3", start(Some(3))),
        ("start_replication slot one physical 1/a000000", start(None)),
        ("CREATE_REPLICATION_SLOT \"s\" TEMPORARY PHYSICAL (RESERVE_WAL)", Some(Command::CreateSlot("s".into()))),
        ("CREATE_REPLICATION_SLOT s LOGICAL pgoutput", None),
        ("START_REPLICATION SLOT s LOGICAL 0/0", None),
        ("START_REPLICATION 1/A000000 TIMELINE -1", None),
        ("BASE_BACKUP", None),
        ("", None),
    ] {
        assert_eq!(Command::parse(text), command, "{text}");
    }
}
