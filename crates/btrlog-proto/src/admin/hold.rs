//! The holds that keep records from being trimmed.

use std::task::Poll;

use crate::format::keys::{self, LogRef};
use crate::format::manifest::Manifest;
use crate::format::name::check_label;
use crate::limits::HOLDS_MAX;
use crate::runtime::{Context, Edit, Machine, Update};
use crate::{ErrorKind, Lsn, Result};

/// Places or moves a named hold, or releases it.
#[derive(Debug)]
pub struct Hold {
    log: LogRef,
    name: String,
    lsn: Option<Lsn>,
    update: Update<Manifest>,
}

impl Hold {
    pub fn new(log: LogRef, name: &str, lsn: Option<Lsn>) -> Hold {
        Hold {
            log,
            name: name.into(),
            lsn: lsn.map(|lsn| lsn.clamp(Lsn::FIRST, Lsn::MAX - 1)),
            update: Update::default(),
        }
    }
}

impl Machine for Hold {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        check_label("hold", &self.name)?;
        let edit = |manifest| {
            let mut manifest = self.log.check(manifest)?;
            manifest.check_unsharded()?;
            let before = manifest.holds.remove(&self.name);
            let first = manifest.trim_lsn;
            if let Some(lsn) = self.lsn {
                if lsn < first {
                    let message = format!("LSN {lsn} has been trimmed already; the first record is {first}: hold that");
                    return Err(ErrorKind::Trimmed.because(message));
                }
                if manifest.holds.len() >= HOLDS_MAX {
                    return Err(
                        ErrorKind::Invalid.because(format!("it has the most holds it can, {HOLDS_MAX}: release one"))
                    );
                }
                manifest.holds.insert(self.name.clone(), lsn);
            }
            Ok(if before == self.lsn { Edit::Keep(manifest) } else { Edit::Write(manifest) })
        };
        self.update.poll(cx, &keys::manifest(&self.log.name), edit).map_ok(drop)
    }
}
