//! One store request on an application's behalf.

use std::task::Poll;

use crate::Result;
use crate::archive::Writes;
use crate::runtime::{Call, Context, Machine};
use crate::store::{Request, Response};

use bytes::Bytes;

/// Creates an object, or finds that it is there with the same bytes.
#[derive(Debug)]
pub struct Put(Writes);

impl Put {
    pub fn new(key: String, body: Bytes) -> Put {
        let mut writes = Writes::default();
        writes.add(Request::Create { key, body: vec![body] });
        Put(writes)
    }
}

impl Machine for Put {
    type Output = ();

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll(cx)
    }
}

/// Sends a request until it has a definite answer, or the client's time is up.
#[derive(Debug)]
pub struct Ask {
    request: Request,
    call: Option<Call>,
}

impl Ask {
    pub fn new(request: Request) -> Ask {
        Ask { request, call: None }
    }
}

impl Machine for Ask {
    type Output = Response;

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response>> {
        let call = self.call.get_or_insert_with(|| match self.request {
            Request::Get { size_max, .. } if size_max < u64::MAX => cx.issue(self.request.clone()).awaiting(size_max),
            Request::GetPart { ref range, .. } => {
                cx.issue(self.request.clone()).awaiting(range.end.saturating_sub(range.start))
            }
            _ => cx.issue(self.request.clone()),
        });
        cx.poll_call(call)
    }
}
