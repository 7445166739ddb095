//! Finding logs by name, without listing their segments.

use std::task::{Poll, ready};

use crate::format::keys::{self, LOG_MARKER};
use crate::format::manifest::Manifest;
use crate::format::name::{self, LogName, Prefix};
use crate::runtime::{Call, Context, Machine};
use crate::store::{Request, Response};
use crate::{ErrorKind, Instant, Result};

const REQUESTS_MAX: usize = 16;

/// The logs whose names start with a prefix, sorted. One whose manifest is damaged comes with `None`.
#[derive(Debug)]
pub struct ListLogs<T = Manifest> {
    keep: fn(Manifest) -> Option<T>,
    prefix: String,
    tenant: Prefix,
    has_shards: bool,
    has_all_unreadable: bool,
    count_min: u64,
    /// Names so far, each empty or ending in `/`.
    folders: Vec<String>,
    listings: Vec<(String, Option<Call>)>,
    names: Vec<LogName>,
    /// Each load has the time at which it was asked for.
    loads: Vec<(LogName, Instant, Option<Call>)>,
    found: Vec<(LogName, Option<T>)>,
}

impl ListLogs {
    pub fn new(prefix: &str) -> ListLogs {
        ListLogs::keeping(prefix, Some)
    }
}

impl<T> ListLogs<T> {
    /// Gives what `keep` makes of each manifest, so that they need not all be in memory at once.
    pub fn keeping(prefix: &str, keep: fn(Manifest) -> Option<T>) -> Self {
        // Starting at the prefix's own folder needs no right to list anybody else's.
        let of_shards = prefix.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix("/@");
        let folders = match of_shards.unwrap_or(prefix).rsplit_once('/').map(|(parent, _)| LogName::new(parent)) {
            None => vec![String::new()],
            Some(Ok(parent)) => vec![format!("{parent}/")],
            Some(Err(_)) => Vec::new(),
        };
        ListLogs {
            keep,
            prefix: prefix.into(),
            tenant: Prefix::ALL,
            has_shards: true,
            has_all_unreadable: false,
            count_min: 0,
            folders,
            listings: Vec::new(),
            names: Vec::new(),
            loads: Vec::new(),
            found: Vec::new(),
        }
    }

    /// Leaves out shards, unless the prefix asks for those of one log.
    pub fn without_shards(self) -> Self {
        ListLogs { has_shards: self.prefix.contains("/@"), ..self }
    }

    /// Leaves out the logs that `tenant` does not cover.
    pub fn within(self, tenant: Option<Prefix>) -> Self {
        ListLogs { tenant: tenant.unwrap_or(Prefix::ALL), ..self }
    }

    /// Makes it give `None` for a manifest that is missing, refused or of a newer format too, since a tenant can cause
    /// all three.
    pub fn with_all_unreadable(self) -> Self {
        ListLogs { has_all_unreadable: true, ..self }
    }

    /// Finds nothing, and reads no manifest, if there are no more names than this, those of deleted logs included.
    pub(super) fn unless_at_most(self, count: u64) -> Self {
        ListLogs { count_min: count + 1, ..self }
    }

    /// Ready once all names are known.
    fn poll_names(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut index = 0;
        loop {
            let room = (REQUESTS_MAX - self.listings.len()).min(self.folders.len());
            self.listings.extend(self.folders.drain(self.folders.len() - room..).map(|folder| (folder, None)));
            let Some((folder, call)) = self.listings.get_mut(index) else { break };
            match cx.store(call, || Request::Folders { prefix: key_prefix(folder, &self.prefix) })? {
                Poll::Pending => index += 1,
                Poll::Ready(Response::Folders(children)) => {
                    let (folder, _) = self.listings.remove(index);
                    children.iter().for_each(|child| self.consider(&folder, child));
                }
                Poll::Ready(other) => return Poll::Ready(Err(other.unexpected())),
            }
        }
        if self.listings.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn consider(&mut self, parent: &str, child: &str) {
        let log = child.strip_suffix(LOG_MARKER);
        let name = match log.and_then(|log| log.split_once('@')) {
            Some((log, index)) => name::unescape(log).map(|part| format!("{parent}{part}/@{index}")),
            None => name::unescape(log.unwrap_or(child)).map(|part| format!("{parent}{part}")),
        };
        let Some(name) = name.and_then(|name| LogName::new(&name).ok()) else { return };
        if log.is_none() {
            let folder = format!("{name}/");
            let overlaps = |prefix: &str| folder.starts_with(prefix) || prefix.starts_with(&folder);
            if overlaps(&self.prefix) && overlaps(&self.tenant.folder()) {
                self.folders.push(folder);
            }
        } else if name.as_str().starts_with(&self.prefix)
            && self.tenant.covers(name.as_str())
            && (self.has_shards || !name.is_shard())
        {
            self.names.push(name);
        }
    }
}

/// The start of the keys of those children of `folder` that can lead to a name that starts with `prefix`.
fn key_prefix(folder: &str, prefix: &str) -> String {
    let part = prefix.strip_prefix(folder).and_then(|rest| rest.split('/').next()).unwrap_or_default();
    // How a dot is written depends on what follows it. A part that is no name matches nothing in any case.
    let start = LogName::new(part.trim_end_matches('.')).map_or(String::new(), |start| name::escape(start.as_str()));
    format!("{}{}{start}", keys::LOGS, name::escape_parts(folder))
}

impl<T: Send + std::fmt::Debug + 'static> Machine for ListLogs<T> {
    type Output = Vec<(LogName, Option<T>)>;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>> {
        ready!(self.poll_names(cx))?;
        if (self.names.len() as u64) < std::mem::take(&mut self.count_min) {
            return Poll::Ready(Ok(Vec::new()));
        }
        let mut index = 0;
        loop {
            let room = (REQUESTS_MAX - self.loads.len()).min(self.names.len());
            self.loads.extend(self.names.drain(self.names.len() - room..).map(|name| (name, cx.now, None)));
            let Some((name, asked_at, call)) = self.loads.get_mut(index) else { break };
            let found = match cx.load::<Manifest>(call, &keys::manifest(name)) {
                Poll::Pending => {
                    index += 1;
                    continue;
                }
                Poll::Ready(Ok(Some(loaded))) => Some(loaded.document).filter(|manifest| !manifest.deleted).map(Some),
                Poll::Ready(Ok(None)) => self.has_all_unreadable.then_some(None),
                Poll::Ready(Err(error)) => match error.kind {
                    // An outage is waited out. What fails sooner is wrong with this manifest, as a lost file is.
                    ErrorKind::Unavailable if cx.sleep_for_timeout(*asked_at).is_ready() => {
                        return Poll::Ready(Err(error));
                    }
                    ErrorKind::Corrupt => Some(None),
                    _ if error.is_outage() || self.has_all_unreadable => Some(None),
                    _ => return Poll::Ready(Err(error)),
                },
            };
            let (name, ..) = self.loads.remove(index);
            self.found.extend(found.map(|manifest| (name, manifest.and_then(self.keep))));
        }
        if !self.loads.is_empty() {
            return Poll::Pending;
        }
        self.found.sort_by(|a, b| a.0.cmp(&b.0));
        Poll::Ready(Ok(std::mem::take(&mut self.found)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_store_is_asked_for_the_prefix_and_misses_no_name() {
        assert_eq!(
            [key_prefix("", "sh"), key_prefix("a b/", "a b/c d."), key_prefix("shop/", "sh")],
            ["logs/sh", "logs/a=20b/c=20d", "logs/shop/"]
        );
        for name in ["a.b", "a..", ".a", "..a", "é =@", "a"] {
            let key = keys::folder(&LogName::new(name).unwrap());
            for prefix in (0..=name.len()).filter_map(|size| name.get(..size)) {
                assert!(key.starts_with(&key_prefix("", prefix)), "{key} for {prefix:?}");
            }
        }
    }
}
