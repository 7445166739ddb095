//! Whether a tenant may have another log. Racing creations can pass together; the nodes then refuse to open the extra.

use std::collections::BTreeMap;
use std::task::{Poll, ready};

use super::{FindLog, ListLogs};
use crate::format::name::{LogName, Prefix};
use crate::format::quota::Quota;
use crate::runtime::{Context, Machine};
use crate::{ErrorKind, Result};

#[derive(Debug)]
pub(super) struct Headroom {
    limits: BTreeMap<Prefix, Quota>,
    prefix: Prefix,
    limit: u64,
    wanted: u64,
    find: Option<FindLog>,
    list: ListLogs,
}

impl Headroom {
    /// `None` if there is no limit. Each shard counts as a log.
    pub fn new(limits: BTreeMap<Prefix, Quota>, name: &LogName, shards: usize) -> Option<Headroom> {
        let (prefix, quota) = Prefix::longest(&limits, name)?;
        let prefix = prefix.clone();
        let limit = quota.logs?;
        let wanted = shards as u64;
        let list = ListLogs::new(prefix.as_str()).unless_at_most(limit.saturating_sub(wanted));
        Some(Headroom { limits, prefix, limit, wanted, find: Some(FindLog::new(name.clone())), list })
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(find) = &mut self.find {
            match ready!(find.poll(cx)) {
                Err(error) if error.kind == ErrorKind::NotFound => self.find = None,
                found => return Poll::Ready(found.map(drop)),
            }
        }
        let logs = match ready!(self.list.poll(cx)) {
            // These credentials reach only a part of the prefix.
            Err(error) if error.kind == ErrorKind::Unauthorized => Vec::new(),
            logs => logs?,
        };
        let is_own = |name| Prefix::longest(&self.limits, name).is_some_and(|(prefix, _)| *prefix == self.prefix);
        let own = logs.iter().filter(|(name, it)| is_own(name) && it.as_ref().is_none_or(|it| it.settings.shards == 1));
        let count = own.count() as u64;
        let Headroom { prefix, limit, wanted, .. } = &*self;
        if count + wanted <= *limit {
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(Err(ErrorKind::OverLimit.because(format!(
            "the limit on logs under {prefix:?} is {limit}, and this would make {}: delete one, or raise the limit \
             with `btrlog limit set`",
            count + wanted
        ))))
    }
}
