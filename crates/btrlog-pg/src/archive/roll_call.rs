//! How a restore learns whether a bridge streams from a live server: it asks through the store, and the bridge answers.
//!
//! So no clocks are compared, and a bridge writes nothing while nobody asks.

use std::time::Duration;

use btrlog_proto::format::document::{Document, Revised};
use serde::{Deserialize, Serialize};

use super::Archive;
use crate::Result;

const NAME: &str = "roll-call";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RollCall {
    revision: u64,
    /// The number of the last question, and of the last that has an answer.
    asked: u64,
    answered: u64,
    is_streaming: bool,
}

impl Document for RollCall {
    const KIND: &'static str = "pg-roll-call";
    const REMEDY: &'static str = "delete it";
    const VERSION: u8 = 2;

    fn is_consistent(&self) -> bool {
        self.revision < 1 << 62 && self.asked < 1 << 62
    }
}

impl Revised for RollCall {
    fn revision_mut(&mut self) -> &mut u64 {
        &mut self.revision
    }
}

impl RollCall {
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
    pub(crate) fn roll_call(&self) -> Result<RollCall> {
        Ok(self.attachments.load(NAME)?.unwrap_or_default())
    }

    /// Returns the question's number.
    pub(crate) fn ask_for_bridge(&self) -> Result<u64> {
        let question = self.roll_call()?.asked + 1;
        self.change_roll_call(|call| call.asked = call.asked.max(question)).map(|()| question)
    }

    pub(crate) fn answer(&self, question: u64, is_streaming: bool) -> Result<()> {
        self.change_roll_call(|call| {
            if call.answered < question {
                (call.answered, call.is_streaming) = (question, is_streaming);
            }
        })
    }

    fn change_roll_call(&self, change: impl Fn(&mut RollCall)) -> Result<()> {
        let changed = self.attachments.update(NAME, |call| {
            let mut call = call.unwrap_or_default();
            change(&mut call);
            Ok(call)
        });
        changed.map(drop)
    }
}
