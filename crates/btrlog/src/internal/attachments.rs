//! What the engine and the integrations keep in the store beside a log.

use std::collections::VecDeque;
use std::thread::{self, Scope, ScopedJoinHandle};

use btrlog_proto::ErrorKind;
use btrlog_proto::admin::{Ask, Put};
use btrlog_proto::format::document::Revised;
use btrlog_proto::limits::DOCUMENT_SIZE_MAX;
use btrlog_proto::store::{Request, Response, Version};
use bytes::Bytes;

use crate::{Error, Log, Result};

const SWAPS_MAX: usize = 20;
const TRANSFERS_MAX: usize = 4;
const LISTING_SIZE: usize = 1000;

/// One application's folder, within which all names are. Its objects go when the log is deleted. A directory store
/// keeps the documents.
#[derive(Clone, Debug)]
pub struct Attachments {
    log: Log,
    folder: String,
}

impl Attachments {
    pub(crate) fn new(log: Log, application: &str) -> Attachments {
        Attachments { folder: format!("{}{application}/", log.log.attachments()), log }
    }

    /// The key in the store, for messages.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    fn read(&self, request: Request) -> Result<Response> {
        self.log.connection.serve(self.log.run(Ask::new(request)))
    }

    fn write(&self, request: Request) -> Result<Response> {
        self.log.connection.serve(self.log.change(Ask::new(request)))
    }

    /// An object that exists already must have the same bytes.
    pub fn create(&self, name: &str, body: Vec<u8>) -> Result<()> {
        self.log.connection.serve(self.log.change(Put::new(self.key(name), body.into())))
    }

    /// `None` if there is no such object.
    pub fn get(&self, name: &str, size_max: u64) -> Result<Option<Bytes>> {
        match self.read(Request::Get { key: self.key(name), size_max })? {
            Response::Object(body) => Ok(Some(body)),
            _ => Ok(None),
        }
    }

    /// The first `limit` names below `folder`, which ends in `/`, that sort after `after`.
    pub fn list(&self, folder: &str, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let request = Request::List { prefix: self.key(folder), after: after.map(|name| self.key(name)), limit };
        let Response::Listed(entries) = self.read(request)? else { return Ok(Vec::new()) };
        Ok(entries.iter().filter_map(|entry| Some(entry.key.strip_prefix(&self.folder)?.to_owned())).collect())
    }

    /// Hands `visit` the names below `folder` that sort before `end`, a page at a time.
    pub fn pages(&self, folder: &str, end: &str, mut visit: impl FnMut(Vec<String>) -> Result<()>) -> Result<()> {
        let mut after = None;
        loop {
            let mut names = self.list(folder, after.as_deref(), LISTING_SIZE)?;
            names.retain(|name| name.as_str() < end);
            after = names.get(LISTING_SIZE - 1).cloned();
            visit(names)?;
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Deletes the objects below `folder` that sort before `end`, unless they are to be kept.
    pub fn sweep(&self, folder: &str, end: &str, keep: impl Fn(&str) -> bool) -> Result<()> {
        self.pages(folder, end, |names| {
            let keys = names.iter().filter(|name| !keep(name)).map(|name| Ok(self.key(name)));
            in_parallel(keys, |key| self.write(Request::Delete { key }), |_| Ok(()))
        })
    }

    /// `None` if there is no such document.
    pub fn load<D: Revised>(&self, name: &str) -> Result<Option<D>> {
        Ok(self.load_version(name)?.map(|(document, _)| document))
    }

    fn load_version<D: Revised>(&self, name: &str) -> Result<Option<(D, Version)>> {
        let key = self.key(name);
        let Response::Document { body, version } = self.read(Request::Load { key: key.clone() })? else {
            return Ok(None);
        };
        Ok(Some((D::decode(&key, &body).map_err(Error)?, version)))
    }

    /// Stores what `change` makes of a document, if that is something else. A swap that seems lost may have landed,
    /// so `change` must leave its own result as it is.
    pub fn update<D: Revised + Clone + PartialEq, E: From<Error>>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<D>) -> Result<D, E>,
    ) -> Result<D, E> {
        let refuse = |kind: ErrorKind, problem| self.log.error(kind.because(format!("{} {problem}", self.key(name))));
        for _ in 0..SWAPS_MAX {
            let (old, expected) = self.load_version::<D>(name)?.unzip();
            let mut new = change(old.clone())?;
            if old.as_ref() == Some(&new) {
                return Ok(new);
            }
            *new.revision_mut() += 1;
            let body = new.encode();
            if body.len() as u64 > DOCUMENT_SIZE_MAX {
                return Err(refuse(ErrorKind::Invalid, "would exceed 8 MiB: remove old backups").into());
            }
            if let Response::Swapped(_) = self.write(Request::Swap { key: self.key(name), expected, body })? {
                return Ok(new);
            }
        }
        Err(refuse(ErrorKind::Unavailable, "is being changed by several machines at once: try again").into())
    }
}

/// Runs `work` on a few inputs at once, and hands the results to `finish` in order.
pub fn in_parallel<I: Send, O: Send, E: From<Error> + Send>(
    inputs: impl Iterator<Item = Result<I, E>>,
    work: impl Fn(I) -> Result<O, E> + Sync,
    mut finish: impl FnMut(O) -> Result<(), E>,
) -> Result<(), E> {
    fn join<O>(running: ScopedJoinHandle<'_, O>) -> O {
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
    let work = &work;
    let no_thread = |error| Error(ErrorKind::Other.because(format!("cannot start a thread: {error}")));
    thread::scope(|scope: &Scope<'_, '_>| {
        let mut running = VecDeque::new();
        for input in inputs {
            if running.len() == TRANSFERS_MAX {
                finish(join(running.pop_front().expect("it is full"))?)?;
            }
            let input = input?;
            running.push_back(thread::Builder::new().spawn_scoped(scope, move || work(input)).map_err(no_thread)?);
        }
        running.into_iter().try_for_each(|running| finish(join(running)?))
    })
}
