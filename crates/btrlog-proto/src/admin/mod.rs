//! One-off operations on logs and on the registry.

mod access;
mod ask;
mod check;
mod configure;
mod drain;
mod headroom;
mod list;
mod logs;
mod nodes;
mod paths;
mod roll_call;
mod trim;
mod verify;

pub use access::{Amend, Amended, Amendment};
pub use ask::Ask;
pub use check::CheckStore;
pub use configure::Configure;
pub use drain::Drain;
pub use list::ListLogs;
pub use logs::{CreateLog, Created, DeleteLog, Fence, Fenced, FindLog};
pub(crate) use nodes::no_nodes;
pub use nodes::{LoadRegistry, Register, Status, failures_tolerated};
pub use paths::{Path, ProbePaths};
pub(crate) use roll_call::RollCall;
pub use trim::{Hold, Trim};
pub use verify::{Verified, Verify};
