//! Routine tidying by a log's own writer or appender, for logs that have no nodes to do it.

use std::task::Poll;

use super::Tidy;
use crate::format::name::LogName;
use crate::runtime::{Context, Event, Machine};

/// A pass that fails is not repeated: the next one finds the same work.
#[derive(Debug)]
pub(crate) struct Tidier {
    name: LogName,
    is_due: bool,
    pass: Option<Box<Tidy>>,
}

impl Tidier {
    pub fn new(name: LogName) -> Tidier {
        Tidier { name, is_due: false, pass: None }
    }

    /// A pass that starts after this call.
    pub fn request(&mut self) {
        self.is_due = true;
    }

    pub fn is_idle(&self) -> bool {
        !self.is_due && self.pass.is_none()
    }

    /// Returns whether it is idle.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> bool {
        while !self.is_idle() {
            let pass = self.pass.get_or_insert_with(|| {
                self.is_due = false;
                Box::new(Tidy::routine(self.name.clone()))
            });
            match pass.poll(cx) {
                Poll::Pending => return false,
                Poll::Ready(Err(error)) => cx.report(Event::HousekeepingFailed { log: self.name.clone(), error }),
                Poll::Ready(Ok(_)) => {}
            }
            self.pass = None;
            cx.notify();
        }
        true
    }
}
