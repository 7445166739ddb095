//! Listings in byte order, from servers whose pages may be short, empty or in any order.

use std::sync::atomic::Ordering::Relaxed;

use btrlog_proto::Time;
use object_store::list::{PaginatedListOptions, PaginatedListResult};
use object_store::path::Path;
use unicode_normalization::UnicodeNormalization;

use super::client::{Attempt, Client};
use super::errors::Error;
use crate::{Entry, FailureKind};

const PAGE_KEYS_MAX: usize = 1000;
/// A listing stops early only after this many keys in order, which a server that shuffles them will not produce.
const ORDERED_KEYS_MIN: usize = 16;

impl Client {
    pub fn lists_in_order(&self) -> bool {
        self.connection.lists_in_order && !self.has_listed_out_of_order.load(Relaxed)
    }
}

impl Attempt<'_> {
    pub(super) async fn list(&self, prefix: &str, after: Option<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        let after = after.unwrap_or_default();
        if limit == 0 || (!after.starts_with(prefix) && *after > *prefix) {
            return Ok(Vec::new());
        }
        if self.client.connection.lists_in_order {
            match self.list_in_order(prefix, &after, limit).await? {
                Some(entries) => return Ok(entries),
                None => self.client.has_listed_out_of_order.store(true, Relaxed),
            }
        }
        let mut options = PaginatedListOptions::default();
        let mut entries = Vec::new();
        loop {
            let page = self.page(prefix, &options).await?;
            entries.extend(self.entries(prefix, &page).filter(|entry| entry.key > after));
            entries.sort_by(|a, b| a.key.cmp(&b.key));
            entries.truncate(limit);
            let Some(token) = page.page_token else { return Ok(entries) };
            options.page_token = Some(token);
        }
    }

    /// `None` if the keys turn out not to be in order.
    async fn list_in_order(&self, prefix: &str, after: &str, limit: usize) -> Result<Option<Vec<Entry>>, Error> {
        // Some servers reject a starting point outside the prefix.
        let offset = after.starts_with(prefix).then(|| format!("{}{after}", self.client.bucket.prefix));
        let mut options = PaginatedListOptions { offset, ..Default::default() };
        let wanted = limit.max(ORDERED_KEYS_MIN);
        let mut entries = Vec::new();
        let mut last = String::new();
        while entries.len() < wanted {
            options.max_keys = Some((wanted - entries.len()).clamp(ORDERED_KEYS_MIN, PAGE_KEYS_MAX));
            let page = self.page(prefix, &options).await?;
            for entry in self.entries(prefix, &page) {
                if entry.key < last {
                    return Ok(None);
                }
                last.clone_from(&entry.key);
                entries.extend(Some(entry).filter(|entry| *entry.key > *after));
            }
            let Some(token) = page.page_token else { break };
            options.page_token = Some(token);
        }
        entries.truncate(limit);
        Ok(Some(entries))
    }

    pub(super) async fn folders(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let mut options = PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
        let mut names = Vec::new();
        let parent = prefix.trim_end_matches(|c| c != '/');
        // A directory bucket takes only a prefix that ends in a slash.
        let asked = if self.client.connection.lists_in_order { prefix } else { parent };
        loop {
            let page = self.page(asked, &options).await?;
            let keys = page.result.common_prefixes.iter().filter_map(|folder| self.key_below(parent, folder));
            let keys = keys.filter(|key| asked == prefix || key.starts_with(prefix));
            names.extend(keys.map(|key| key[parent.len()..].to_owned()));
            let Some(token) = page.page_token else { break };
            options.page_token = Some(token);
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    async fn page(&self, prefix: &str, options: &PaginatedListOptions) -> Result<PaginatedListResult, Error> {
        let prefix = format!("{}{prefix}", self.client.bucket.prefix);
        self.client.counters.list();
        let mut page =
            self.timed(0, self.client.connection.service.list_paginated(Some(&prefix), options.clone())).await?;
        page.page_token.take_if(|token| token.is_empty());
        if page.page_token.is_some() && page.page_token == options.page_token {
            return Err(Error::Other(FailureKind::Broken, "it returns the same page forever; use another store"));
        }
        Ok(page)
    }

    fn entries(&self, prefix: &str, page: &PaginatedListResult) -> impl Iterator<Item = Entry> {
        let objects = page.result.objects.iter();
        objects.filter_map(move |it| {
            Some(Entry {
                key: self.key_below(prefix, &it.location)?,
                size: it.size,
                written_at: Time(it.last_modified.timestamp_micros().try_into().unwrap_or(0)),
            })
        })
    }

    /// `None` for what lies outside the prefix.
    fn key_below(&self, prefix: &str, path: &Path) -> Option<String> {
        let asked = format!("{}{prefix}", self.client.bucket.prefix);
        let (slash, _) = path.as_ref().match_indices('/').nth(asked.matches('/').count() - 1)?;
        let (shown, rest) = path.as_ref().split_at(slash + 1);
        // R2 takes all Unicode spellings of a key for one, and lists whichever was uploaded last.
        (shown == asked || shown.nfc().eq(asked.nfc())).then(|| format!("{prefix}{rest}"))
    }
}
