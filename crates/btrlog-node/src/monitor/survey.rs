//! Asking every worker for a report. Requests that wait together share a round, and rounds are paced, so no number of
//! HTTP clients can keep a worker busy.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::http::CONNECTIONS_MAX;
use crate::Control;
use crate::mail::{Address, Delivery};
use crate::meter::Report;

pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(50);

/// One report for each thread. `None` for one that did not answer in time.
pub(super) type Reports = Arc<[Option<Report>]>;
type Wish = (Control, oneshot::Sender<Reports>);

#[derive(Clone)]
pub(super) struct Surveyor(mpsc::Sender<Wish>);

impl Surveyor {
    pub fn spawn() -> Surveyor {
        let (sender, wishes) = mpsc::channel(CONNECTIONS_MAX);
        tokio::spawn(run(wishes));
        Surveyor(sender)
    }

    pub async fn ask(&self, control: &Control) -> Reports {
        let (reply, reports) = oneshot::channel();
        let _ = self.0.send((control.clone(), reply)).await;
        reports.await.unwrap_or_else(|_| control.0.workers.iter().map(|_| None).collect())
    }
}

async fn run(mut wishes: mpsc::Receiver<Wish>) {
    let mut waiting = Vec::new();
    let mut questions = Vec::new();
    while wishes.recv_many(&mut waiting, CONNECTIONS_MAX).await > 0 {
        let reports = round(&waiting[0].0.0.workers, &mut questions).await;
        waiting.drain(..).for_each(|(_, reply)| _ = reply.send(reports.clone()));
        sleep(PAUSE).await;
    }
}

/// A question that is still open is not asked again, so a stuck worker's mailbox holds one at most.
async fn round(workers: &[Address], questions: &mut Vec<Option<oneshot::Receiver<Report>>>) -> Reports {
    questions.resize_with(workers.len(), || None);
    for (worker, question) in workers.iter().zip(questions.iter_mut()) {
        if !question.as_mut().is_some_and(|open| matches!(open.try_recv(), Err(TryRecvError::Empty))) {
            let (reply, answer) = oneshot::channel();
            worker.post(Delivery::Question(reply));
            worker.waker.wake();
            *question = Some(answer);
        }
    }
    let deadline = Instant::now() + PATIENCE;
    let mut reports = Vec::new();
    for answer in questions.iter_mut().flatten() {
        reports.push(timeout_at(deadline, answer).await.ok().and_then(Result::ok));
    }
    reports.into()
}
