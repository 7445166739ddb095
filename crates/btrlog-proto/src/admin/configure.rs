//! Changing the settings of a log that may be in use.

use std::task::{Poll, ready};

use crate::epoch::no_nodes;
use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::settings::{Choices, LogSettings, Mode};
use crate::runtime::{Call, Context, Edit, Machine, Update};
use crate::tidy::Tidier;
use crate::transition::{Goal, Transition};
use crate::{ErrorKind, Result};

#[derive(Debug)]
enum Step {
    CountNodes(Option<Call>),
    Swap(usize, Update<Manifest>),
    Close(LogSettings, Transition),
    Tidy(LogSettings, Tidier),
}

/// Records the new settings, and then closes the open epoch, so that its writer opens the next one with them.
///
/// These are two swaps, because a writer that has lost its nodes can close its epoch when nobody else can.
#[derive(Debug)]
pub struct Configure {
    log: LogRef,
    choices: Choices,
    step: Step,
}

impl Configure {
    pub fn new(log: LogRef, choices: Choices) -> Configure {
        Configure { log, choices, step: Step::CountNodes(None) }
    }
}

fn check(old: LogSettings, new: LogSettings, nodes: usize) -> Result<()> {
    new.check()?;
    let problem = if (old.mode == Mode::Chain) != (new.mode == Mode::Chain) {
        "a log cannot change to or from mode chain"
    } else if old.shards != new.shards {
        "a log's number of shards cannot change"
    } else if new.nodes_needed() > old.nodes_needed().max(nodes) {
        return Err(no_nodes(nodes, new.write_quorum));
    } else {
        return Ok(());
    };
    Err(ErrorKind::Invalid.because(format!("{problem}: create another log, and copy the records to it")))
}

impl Machine for Configure {
    type Output = LogSettings;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<LogSettings>> {
        loop {
            self.step = match &mut self.step {
                Step::CountNodes(call) => {
                    Step::Swap(ready!(cx.registry(call))?.candidates().count(), Update::default())
                }
                Step::Swap(nodes, update) => {
                    let edit = |manifest| {
                        let manifest = self.log.check(manifest)?;
                        let settings = self.choices.over(manifest.settings);
                        if settings == manifest.settings {
                            return Ok(Edit::Keep(manifest));
                        }
                        check(manifest.settings, settings, *nodes)?;
                        Ok(Edit::Write(Manifest { settings, ..manifest }))
                    };
                    let Manifest { settings, open, .. } =
                        ready!(update.poll(cx, &keys::manifest(&self.log.name), edit))?;
                    // Even if nothing has changed, since an earlier attempt may have stopped between its two swaps.
                    match open {
                        Some(open) => {
                            Step::Close(settings, Transition::new(self.log.clone(), Goal::Close { epoch: open.epoch }))
                        }
                        None => return Poll::Ready(Ok(settings)),
                    }
                }
                Step::Close(settings, transition) => {
                    ready!(transition.poll(cx))
                        .map_err(|error| error.within("the settings are saved, but apply only from its next epoch"))?;
                    Step::Tidy(*settings, transition.tidier())
                }
                Step::Tidy(settings, tidier) => {
                    return if tidier.poll(cx) { Poll::Ready(Ok(*settings)) } else { Poll::Pending };
                }
            };
        }
    }
}
