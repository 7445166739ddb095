//! What a client runs.

use std::any::Any;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::task::Poll;

use super::Context;
use crate::{Result, TaskId};

pub trait Task: Any + Send + Debug {
    fn step(&mut self, cx: &mut Context<'_>);
}

/// A state machine that ends with one result. It is not polled again after that.
pub trait Machine: Send + Debug + 'static {
    type Output: Send + Debug;
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Self::Output>>;
}

/// A [`Machine`] as a task.
#[derive(Debug)]
pub enum Operation<M: Machine> {
    Running(M),
    Done(Option<Result<M::Output>>),
}

impl<M: Machine> Operation<M> {
    /// Ready once.
    pub fn take_result(&mut self) -> Poll<Result<M::Output>> {
        match self {
            Operation::Running(_) => Poll::Pending,
            Operation::Done(result) => result.take().map_or(Poll::Pending, Poll::Ready),
        }
    }
}

impl<M: Machine> Task for Operation<M> {
    fn step(&mut self, cx: &mut Context<'_>) {
        if let Operation::Running(machine) = self
            && let Poll::Ready(result) = machine.poll(cx)
        {
            *self = Operation::Done(Some(result));
            cx.notify();
        }
    }
}

/// The one reference to a task. The task lives until the handle is given to [`Client::remove`](crate::client::Client::remove).
#[derive(Debug)]
pub struct Handle<T>(pub(crate) TaskId, pub(crate) PhantomData<fn() -> T>);

impl<T> Handle<T> {
    pub fn id(&self) -> TaskId {
        self.0
    }
}
