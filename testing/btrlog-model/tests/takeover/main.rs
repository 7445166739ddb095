//! Every promise holds in every state of each configuration, and breaks once a rule is switched off.

mod configurations;
// The rules have switches only in a build with debug assertions.
#[cfg(debug_assertions)]
mod sabotage;

use std::io::Write;

use btrlog_model::takeover::{Bounds, Takeover};
use btrlog_proto::rules::{Rule, switch_off};

fn model(bounds: Bounds, off: Option<Rule>) -> Takeover {
    Takeover::new(bounds).before_each_step(move || switch_off(off))
}

/// Not `println!`, which the test harness hides when a test passes.
fn report(line: String) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}
