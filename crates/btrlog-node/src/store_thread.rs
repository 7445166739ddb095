//! The thread between the workers and the store. It takes the store's locks and starts its threads, so that no worker
//! does, and so that those threads do not inherit a worker's core.

use std::sync::{Arc, mpsc};
use std::thread;

use btrlog_proto::runtime::Ticket;
use btrlog_proto::store::{Failure, FailureKind, Request};

use crate::mail::Delivery;
use crate::store_health::StoreHealth;
use crate::{Control, Result, failed};

/// Takes a worker's index with each request. Workers have a bounded number of them under way.
pub(crate) type StoreSender = mpsc::Sender<(usize, Ticket, Request)>;

/// The thread ends with the last sender.
pub(crate) fn start(store: Arc<StoreHealth>, control: Control) -> Result<StoreSender> {
    let (store_sender, requests): (StoreSender, _) = mpsc::channel();
    let run = move || {
        for (worker, ticket, request) in requests {
            let address = control.0.workers[worker].clone();
            let done = move |outcome| {
                address.post(Delivery::Store(ticket, outcome));
                address.waker.wake();
            };
            if control.is_store_confirmed() {
                store.submit(request, done);
            } else {
                let message = "it has not answered since the node started".into();
                done(Err(Failure { kind: FailureKind::Transient, message }));
            }
        }
    };
    thread::Builder::new().name("btrlog-requests".into()).spawn(run).map_err(failed("no thread"))?;
    Ok(store_sender)
}
