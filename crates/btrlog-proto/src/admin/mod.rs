//! One-off operations on logs and on the registry.

mod access;
mod ask;
mod check;
mod configure;
mod drain;
mod headroom;
mod history;
mod hold;
mod list;
mod logs;
mod nodes;
mod paths;
mod recall;
mod repair;
mod seek;
mod trim;
mod verify;

pub use access::{Amend, Amended, Amendment};
pub use ask::{Ask, Put};
pub use check::CheckStore;
pub use configure::Configure;
pub use drain::{Drain, Drained};
pub use history::{Detach, Readmit, RestoreRegistry};
pub use hold::Hold;
pub use list::ListLogs;
pub use logs::{CreateLog, Created, DeleteLog, Fence, Fenced, FindLog, FindShard, FinishLog};
pub use nodes::{Register, Status, failures_tolerated};
pub use paths::{Path, ProbePaths};
pub use recall::Recall;
pub use repair::{Repair, Repaired};
pub use seek::Seek;
pub use trim::Trim;
pub use verify::{Verified, Verify};
