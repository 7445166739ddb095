//! How a restore learns whether a bridge streams from a live server: it asks through the store, and the bridge answers.
//!
//! So no clocks are compared, and a bridge writes nothing while nobody asks.

use std::time::Duration;

use btrlog::Document;
use serde::{Deserialize, Serialize};

use super::Archive;
use crate::Result;

/// The document's name in the store, which is part of the format.
const NAME: &str = "roll-call";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    revision: u64,
    /// The number of the last question, and of the last that has an answer.
    asked: u64,
    answered: u64,
    is_streaming: bool,
}

impl Document for Probe {
    const KIND: &'static str = "pg-roll-call";
    const REMEDY: &'static str = "delete it";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        self.revision < 1 << 62 && self.asked < 1 << 62
    }

    fn revise(&mut self) {
        self.revision += 1;
    }
}

impl Probe {
    /// A bridge looks for a question this often.
    pub const PERIOD: Duration = Duration::from_secs(2);
    /// It then waits at most this long for a word from its server.
    pub const SERVER_PATIENCE: Duration = Duration::from_secs(3);

    pub fn open_question(&self) -> Option<u64> {
        (self.answered < self.asked).then_some(self.asked)
    }

    pub fn answer_to(&self, question: u64) -> Option<bool> {
        (self.answered >= question).then_some(self.is_streaming)
    }
}

impl Archive {
    pub(crate) fn probe(&self) -> Result<Probe> {
        Ok(self.attachments.load(NAME)?.unwrap_or_default())
    }

    /// Returns the question's number.
    pub(crate) fn ask_for_bridge(&self) -> Result<u64> {
        let question = self.probe()?.asked + 1;
        self.change_probe(|probe| probe.asked = probe.asked.max(question)).map(|()| question)
    }

    pub(crate) fn answer(&self, question: u64, is_streaming: bool) -> Result<()> {
        self.change_probe(|probe| {
            if probe.answered < question {
                probe.answered = question;
                probe.is_streaming = is_streaming;
            }
        })
    }

    fn change_probe(&self, change: impl Fn(&mut Probe)) -> Result<()> {
        let changed = self.attachments.update(NAME, |probe| {
            let mut probe = probe.unwrap_or_default();
            change(&mut probe);
            Ok(probe)
        });
        changed.map(drop)
    }
}
