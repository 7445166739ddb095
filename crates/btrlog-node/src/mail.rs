//! How other threads reach a worker. Nothing here takes a lock, and an append that arrives at its own port never comes
//! this way.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use btrlog_io::Waker;
use btrlog_proto::node::Mail;
use btrlog_proto::runtime::Ticket;
use btrlog_proto::store::Outcome;
use tokio::sync::oneshot;

use crate::meter::Report;

/// Further requests are dropped, like those that find a socket's buffer full.
const REQUESTS_SIZE_MAX: usize = 16 << 20;

#[derive(Debug)]
pub(crate) enum Delivery {
    Mail(Mail),
    /// One for each of the worker's store requests, of which it has a bounded number.
    Store(Ticket, Outcome),
    /// The policy keeper has a new one.
    Policy,
    /// The monitor asks for a report, and has one question open at a time.
    Question(oneshot::Sender<Report>),
}

impl Delivery {
    fn droppable_size(&self) -> usize {
        if let Delivery::Mail(mail) = self { mail.droppable_size().unwrap_or(0) } else { 0 }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Address {
    sender: mpsc::Sender<Delivery>,
    requests_size: Arc<AtomicUsize>,
    pub waker: Waker,
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    receiver: mpsc::Receiver<Delivery>,
    requests_size: Arc<AtomicUsize>,
}

pub(crate) fn open() -> std::io::Result<(Address, Mailbox)> {
    let (sender, receiver) = mpsc::channel();
    let requests_size = Arc::<AtomicUsize>::default();
    let address = Address { sender, requests_size: requests_size.clone(), waker: Waker::new()? };
    Ok((address, Mailbox { receiver, requests_size }))
}

impl Address {
    /// The caller wakes the worker, once for any number of deliveries.
    pub fn post(&self, delivery: Delivery) {
        let size = delivery.droppable_size();
        if size == 0 || self.requests_size.load(Relaxed) < REQUESTS_SIZE_MAX {
            self.requests_size.fetch_add(size, Relaxed);
            // It fails only when the node is stopping.
            let _ = self.sender.send(delivery);
        }
    }
}

impl Mailbox {
    pub fn take(&self) -> Option<Delivery> {
        let delivery = self.receiver.try_recv().ok()?;
        self.requests_size.fetch_sub(delivery.droppable_size(), Relaxed);
        Some(delivery)
    }
}
