//! Read, edit, swap, and again if somebody else was faster.

use std::task::{Poll, ready};
use std::time::Duration;

use super::{Call, Context};
use crate::format::document::Revised;
use crate::format::keys;
use crate::store::Request;
use crate::{Backoff, ErrorKind, Instant, Result};

pub(crate) enum Edit<D> {
    /// The document already is as wanted, perhaps through a swap of ours that landed unannounced.
    Keep(D),
    Write(D),
}

#[derive(Debug)]
pub(crate) struct Update<D> {
    load: Option<Call>,
    swap: Option<(Call, D)>,
    contended_since: Option<Instant>,
    retry_at: Instant,
    backoff: Backoff,
}

impl<D> Default for Update<D> {
    fn default() -> Self {
        Update { load: None, swap: None, contended_since: None, retry_at: Instant(0), backoff: Backoff::default() }
    }
}

impl<D: Revised> Update<D> {
    /// `edit` runs once for each version that is read. Returns the document as it then is in the store.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        key: &str,
        mut edit: impl FnMut(Option<D>) -> Result<Edit<D>>,
    ) -> Poll<Result<D>> {
        loop {
            if let Some((call, _)) = &mut self.swap {
                let won = ready!(cx.poll_swap(call))?;
                match self.swap.take() {
                    Some((_, document)) if won => return Poll::Ready(Ok(document)),
                    Some((_, document)) if document.is_chain() => knock(cx, key, self.backoff.tries() + 1),
                    _ => {}
                }
                if cx.sleep_for_timeout(*self.contended_since.get_or_insert(cx.now)).is_ready() {
                    let message = format!("others keep changing {key} in the store; try again");
                    return Poll::Ready(Err(ErrorKind::Unavailable.because(message)));
                }
                self.retry_at =
                    cx.now + self.backoff.next(Duration::from_millis(1), Duration::from_millis(200), cx.rng);
            }
            ready!(cx.sleep_until(self.retry_at));
            let (document, version) =
                ready!(cx.load::<D>(&mut self.load, key))?.map(|it| (it.document, it.version)).unzip();
            match edit(document)? {
                Edit::Keep(document) => return Poll::Ready(Ok(document)),
                Edit::Write(mut document) => self.swap = Some((cx.swap(key.into(), version, &mut document)?, document)),
            }
        }
    }
}

/// Asks a chain's busy appender for a turn, after the `losses`th lost swap in a row.
pub(crate) fn knock(cx: &mut Context<'_>, manifest_key: &str, losses: u32) {
    if losses >= 2 {
        cx.issue(Request::Create { key: keys::knock_beside(manifest_key), body: Vec::new() });
    }
}
