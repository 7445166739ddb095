//! What an application keeps in the store beside its log.

use std::ops::Range;

use btrlog_proto::ErrorKind;
use btrlog_proto::admin::{Ask, Put};
use btrlog_proto::limits::DOCUMENT_SIZE_MAX;
use btrlog_proto::store::{Request, Response, Version};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Document, Error, Log, Result, Writer};

const CATALOG: &str = "catalog";
const SWAPS_MAX: usize = 20;
const DELETES_MAX: usize = 8;
const LISTING_SIZE: usize = 1000;

/// One application's folder in the store, beside a log. It holds three kinds of things:
///
/// - **Objects** are bytes that never change, such as the parts of a snapshot. They go when the log is deleted.
/// - The **catalog** is one value that only the log's writer can change, such as the name of the newest snapshot.
/// - [**Documents**](Document) are values that any process can change atomically, by the application's own rules.
///
/// A name may contain `/`. Each part between slashes has 1 to 250 bytes, no control character, and no dot at its
/// start. The catalog has the name `catalog`.
///
/// ```
/// # let cluster = btrlog::testing::Cluster::with_nodes(0).unwrap();
/// # pollster::block_on(async {
/// # let client = btrlog::Client::connect(cluster.store()).await?;
/// # let log = client.create("accounts", Default::default()).await?;
/// let attachments = log.attachments("bank");
/// let old = log.open().await?;
/// attachments.create("snapshot/1", b"balances".to_vec()).await?;
/// attachments.publish_catalog(&old, "snapshot/1").await?;
///
/// let new = log.take_over().await?;
/// assert_eq!(attachments.claim_catalog::<String>(&new).await?.unwrap(), "snapshot/1");
/// let refused = attachments.publish_catalog(&old, "snapshot/2").await;
/// assert_eq!(refused.unwrap_err().kind(), btrlog::ErrorKind::Fenced);
/// # btrlog::Result::<()>::Ok(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct Attachments {
    pub(crate) log: Log,
    folder: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Catalog {
    revision: u64,
    /// The application's JSON is kept as text, so that a claim writes it back exactly, whatever its type.
    value: Option<String>,
}

impl Document for Catalog {
    const KIND: &'static str = "catalog";
    const VERSION: u8 = 1;

    fn revise(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }
}

impl Log {
    /// The folder of `application`, which is a name of your choice. btrlog itself uses `consumers`, `kv`, `pg`, `repair`, `s2` and
    /// `sqlite`.
    pub fn attachments(&self, application: &str) -> Attachments {
        Attachments { folder: format!("{}{application}/", self.log.attachments()), log: self.clone() }
    }
}

impl Attachments {
    /// The key that `name` has in the store, for messages.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    /// Stores an object. If it exists already it must have the same bytes, so the call is safe to repeat.
    ///
    /// A fenced writer can still do this. So give each attempt at a snapshot names of its own, as with a
    /// [`Nonce`](crate::Nonce), and rely only on those that the catalog has.
    pub async fn create(&self, name: &str, body: Vec<u8>) -> Result<()> {
        self.log.change(Put::new(self.key(name), body.into())).await
    }

    /// Reads an object, or returns `None` if there is none. One of more than `size_max` bytes is an error. Objects have
    /// no checksum but the store's, so keep one in the catalog or in their bytes.
    pub async fn get(&self, name: &str, size_max: u64) -> Result<Option<Vec<u8>>> {
        match self.log.run(Ask::new(Request::Get { key: self.key(name), size_max })).await? {
            Response::Object(body) => Ok(Some(body.into())),
            _ => Ok(None),
        }
    }

    /// Reads the bytes of an object that lie in `range`, or returns `None` if there is no such object. It gives fewer if
    /// the object ends within them. A range that is empty or begins after the end may be an error.
    pub async fn get_part(&self, name: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        match self.log.run(Ask::new(Request::GetPart { key: self.key(name), range })).await? {
            Response::Object(body) => Ok(Some(body.into())),
            _ => Ok(None),
        }
    }

    /// The names of the first `limit` objects below `folder` that sort after `after`. `folder` ends in `/`, and all
    /// names include it. Some stores list documents too, so keep those out of such a folder.
    pub async fn list(&self, folder: &str, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let request = Request::List { prefix: self.key(folder), after: after.map(|name| self.key(name)), limit };
        let Response::Listed(entries) = self.log.run(Ask::new(request)).await? else { return Ok(Vec::new()) };
        Ok(entries.iter().filter_map(|entry| Some(entry.key.strip_prefix(&self.folder)?.to_owned())).collect())
    }

    /// Deletes the objects below `folder` whose names sort before `end`, except those that `keep` accepts.
    ///
    /// A fenced writer can still do this. So let names sort by age, and delete only what is older than a snapshot that
    /// this writer has published: a successor needs none of that.
    pub async fn delete_before(&self, folder: &str, end: &str, keep: impl Fn(&str) -> bool) -> Result<()> {
        let mut after = None;
        loop {
            let mut names = self.list(folder, after.as_deref(), LISTING_SIZE).await?;
            names.retain(|name| name.as_str() < end);
            after = names.get(LISTING_SIZE - 1).cloned();
            names.retain(|name| !keep(name));
            for names in names.chunks(DELETES_MAX) {
                self.log.check_writable()?;
                let deletes = names.iter().map(|name| Ask::new(Request::Delete { key: self.key(name) })).collect();
                for outcome in self.log.connection.run_all(deletes).await {
                    outcome.map_err(|error| self.log.error(error))?;
                }
            }
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// The catalog, or `None` if none has been published. This is for readers; a new writer uses
    /// [`claim_catalog`](Self::claim_catalog).
    pub async fn catalog<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.parse_catalog(self.load(CATALOG).await?.unwrap_or_default())
    }

    /// Returns the catalog to a writer that has just opened the log. From then on no earlier writer can change it, not
    /// even with a request that is already on its way. So recover from what this returns.
    ///
    /// It fails with [`Fenced`](crate::ErrorKind::Fenced) if `writer` has been replaced or has closed.
    pub async fn claim_catalog<T: DeserializeOwned>(&self, writer: &Writer) -> Result<Option<T>> {
        self.parse_catalog(self.rewrite_catalog(writer, None).await?)
    }

    /// Replaces the catalog, which is stored as JSON of up to 8 MiB.
    ///
    /// It fails with [`Fenced`](crate::ErrorKind::Fenced) if `writer` has been replaced or has closed. As with a record,
    /// a call that fails may have taken effect, but never after the next writer's claim.
    pub async fn publish_catalog<T: Serialize + ?Sized>(&self, writer: &Writer, value: &T) -> Result<()> {
        let json = serde_json::to_string(value)
            .map_err(|error| self.refuse(ErrorKind::Invalid, CATALOG, &format!("cannot hold this value: {error}")))?;
        self.rewrite_catalog(writer, Some(json)).await.map(drop)
    }

    fn parse_catalog<T: DeserializeOwned>(&self, catalog: Catalog) -> Result<Option<T>> {
        let parsed = catalog.value.map(|json| serde_json::from_str(&json)).transpose();
        parsed.map_err(|error| self.refuse(ErrorKind::Invalid, CATALOG, &format!("holds another type: {error}")))
    }

    /// Writes a new revision, which keeps the old value unless there is a new one.
    async fn rewrite_catalog(&self, writer: &Writer, value: Option<String>) -> Result<Catalog> {
        self.log.check_single_writer()?;
        if writer.log().id() != self.log.id() {
            return Err(self.refuse(ErrorKind::Invalid, CATALOG, "can be changed only by this log's writer"));
        }
        for _ in 0..SWAPS_MAX {
            let (old, expected) = self.load_version::<Catalog>(CATALOG).await?.unzip();
            // The order is the fence. If a successor's claim came before the load, this check fails. If it comes
            // after the load, it changes the version, and the swap either precedes it or fails.
            writer.confirm().await?;
            let mut new = old.unwrap_or_default();
            new.value = value.clone().or(new.value);
            if self.swap(CATALOG, expected, &mut new).await? {
                return Ok(new);
            }
        }
        Err(self.contended(CATALOG))
    }

    /// Reads a document, or returns `None` if there is none.
    pub async fn load<D: Document>(&self, name: &str) -> Result<Option<D>> {
        Ok(self.load_version(name).await?.map(|(document, _)| document))
    }

    /// Atomically replaces a document of up to 8 MiB with what `change` makes of it, and returns that. If `change`
    /// fails or changes nothing, nothing is written.
    ///
    /// `change` runs again if another process came between. It may then meet its own result, since a write that seems
    /// lost may have landed, and it must leave that as it is.
    pub async fn update<D: Document, E: From<Error>>(
        &self,
        name: &str,
        mut change: impl FnMut(Option<D>) -> Result<D, E>,
    ) -> Result<D, E> {
        for _ in 0..SWAPS_MAX {
            let (old, expected) = self.load_version::<D>(name).await?.unzip();
            let mut new = change(old.clone())?;
            if old.as_ref() == Some(&new) || self.swap(name, expected, &mut new).await? {
                return Ok(new);
            }
        }
        Err(self.contended(name).into())
    }

    async fn load_version<D: Document>(&self, name: &str) -> Result<Option<(D, Version)>> {
        match self.log.run(Ask::new(Request::Load { key: self.key(name) })).await? {
            Response::Document { body, version } => Ok(Some((D::decode(&self.key(name), &body)?, version))),
            _ => Ok(None),
        }
    }

    /// Returns false if the store no longer has the version `expected`.
    async fn swap(&self, name: &str, expected: Option<Version>, document: &mut impl Document) -> Result<bool> {
        document.revise();
        let body = document.encode();
        if body.len() as u64 > DOCUMENT_SIZE_MAX {
            let problem = "would exceed 8 MiB: remove old backups, or whatever else it lists";
            return Err(self.refuse(ErrorKind::Invalid, name, problem));
        }
        let request = Request::Swap { key: self.key(name), expected, body: body.into() };
        Ok(matches!(self.log.change(Ask::new(request)).await?, Response::Swapped(_)))
    }

    fn contended(&self, name: &str) -> Error {
        self.refuse(ErrorKind::Unavailable, name, "is being changed by several machines at once: try again")
    }

    fn refuse(&self, kind: ErrorKind, name: &str, problem: &str) -> Error {
        self.log.error(kind.because(format!("{} {problem}", self.key(name))))
    }
}
