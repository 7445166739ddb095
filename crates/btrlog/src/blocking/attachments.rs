//! What an application keeps beside its log, for threads.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Writer;
use crate::{Document, Error, Result};

/// See [`crate::Attachments`].
#[derive(Clone, Debug)]
pub struct Attachments(pub(super) crate::Attachments);

impl Attachments {
    fn serve<T>(&self, future: impl Future<Output = T>) -> T {
        self.0.log.connection.serve(future)
    }

    /// See [`crate::Attachments::key`].
    pub fn key(&self, name: &str) -> String {
        self.0.key(name)
    }

    /// See [`crate::Attachments::create`].
    pub fn create(&self, name: &str, body: Vec<u8>) -> Result<()> {
        self.serve(self.0.create(name, body))
    }

    /// See [`crate::Attachments::get`].
    pub fn get(&self, name: &str, size_max: u64) -> Result<Option<Vec<u8>>> {
        self.serve(self.0.get(name, size_max))
    }

    /// See [`crate::Attachments::get_part`].
    pub fn get_part(&self, name: &str, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        self.serve(self.0.get_part(name, range))
    }

    /// See [`crate::Attachments::list`].
    pub fn list(&self, folder: &str, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        self.serve(self.0.list(folder, after, limit))
    }

    /// See [`crate::Attachments::delete_before`].
    pub fn delete_before(&self, folder: &str, end: &str, keep: impl Fn(&str) -> bool) -> Result<()> {
        self.serve(self.0.delete_before(folder, end, keep))
    }

    /// See [`crate::Attachments::catalog`].
    pub fn catalog<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.serve(self.0.catalog())
    }

    /// See [`crate::Attachments::claim_catalog`].
    pub fn claim_catalog<T: DeserializeOwned>(&self, writer: &Writer) -> Result<Option<T>> {
        self.serve(self.0.claim_catalog(&writer.0))
    }

    /// See [`crate::Attachments::publish_catalog`].
    pub fn publish_catalog<T: Serialize + ?Sized>(&self, writer: &Writer, value: &T) -> Result<()> {
        self.serve(self.0.publish_catalog(&writer.0, value))
    }

    /// See [`crate::Attachments::load`].
    pub fn load<D: Document>(&self, name: &str) -> Result<Option<D>> {
        self.serve(self.0.load(name))
    }

    /// See [`crate::Attachments::update`]. `change` may make blocking calls of its own.
    pub fn update<D: Document, E: From<Error>>(
        &self,
        name: &str,
        change: impl FnMut(Option<D>) -> Result<D, E>,
    ) -> Result<D, E> {
        self.serve(self.0.update(name, change))
    }
}
