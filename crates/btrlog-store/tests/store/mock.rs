//! A loopback HTTP server that gives scripted answers, in the dialect of any provider.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use btrlog_mock::{Call, Reply, Server};
use btrlog_store::{Failure, FailureKind, Outcome, Store};

pub const SECRET: &str = "dummysecret0";

pub fn ok(version: usize, body: &str) -> Reply {
    let headers = format!(
        "ETag: \"v{version}\"\r\nx-goog-generation: {version}\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
    );
    Reply::Http { status: 200, headers, body: body.to_owned().into() }
}

/// Its message has a line break and a secret, neither of which may get through.
pub fn refusal(status: u16, code: &str) -> Reply {
    Reply::refusal(status, code, &format!("not\nwith {SECRET}"))
}

pub fn answer(status: u16, body: &str) -> Reply {
    Reply::Http { status, headers: String::new(), body: body.to_owned().into() }
}

#[track_caller]
pub fn assert_fails(outcome: Outcome, kind: FailureKind, words: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind, kind, "{error}");
    assert!(error.message.contains(words) && error.message.contains("://bucket"), "{error}");
    assert!(!error.message.contains('\n') && !error.message.contains(SECRET), "{error}");
}

pub struct Mock {
    server: Server,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Mock {
    pub fn start(answer: impl FnMut(&Call) -> Reply + Send + 'static) -> Self {
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        let (seen, answer) = (Arc::clone(&calls), Mutex::new(answer));
        let handler = move |call: &Call| {
            seen.lock().unwrap().push(call.clone());
            answer.lock().unwrap()(call)
        };
        Self { server: Server::start(([127, 0, 0, 1], 0).into(), handler).unwrap(), calls }
    }

    /// Gives these replies in turn, and then hangs up.
    pub fn script<const N: usize>(replies: [Reply; N]) -> Self {
        let mut replies = replies.into_iter();
        Self::start(move |_| replies.next().unwrap_or(Reply::HangUp))
    }

    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    pub fn open(&self, scheme: &str) -> Store {
        open_at(scheme, &self.endpoint())
    }

    /// Without any credentials but those in `variables`.
    pub fn try_open(&self, scheme: &str, variables: &[(&str, &str)]) -> Result<Store, Failure> {
        try_open_at(&format!("{scheme}://bucket/wal"), &self.endpoint(), variables)
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn methods(&self) -> Vec<String> {
        self.calls().into_iter().map(|call| call.method).collect()
    }
}

pub const KEYS: [(&str, &str); 4] = [
    ("AWS_ACCESS_KEY_ID", "dummykey"),
    ("AWS_SECRET_ACCESS_KEY", SECRET),
    ("GOOGLE_BEARER_TOKEN", SECRET),
    ("AZURE_STORAGE_ACCOUNT_KEY", SECRET),
];

pub fn open_at(scheme: &str, endpoint: &str) -> Store {
    try_open_at(&format!("{scheme}://bucket/wal"), endpoint, &KEYS).unwrap()
}

/// Every service is at `endpoint`, those for credentials too, unless `variables` say otherwise.
pub fn try_open_at(url: &str, endpoint: &str, variables: &[(&str, &str)]) -> Result<Store, Failure> {
    let services = [
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_STS",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "GOOGLE_BASE_URL",
        "GCE_METADATA_HOST",
        "AZURE_STORAGE_ENDPOINT",
        "AZURE_AUTHORITY_HOST",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST",
    ];
    let usual = [("AZURE_STORAGE_ACCOUNT_NAME", "dummy"), ("BTRLOG_REQUEST_TIMEOUT", "60")];
    let all = services.map(|name| (name, endpoint)).into_iter().chain(usual).chain(variables.iter().copied());
    Store::open_with(url, all.map(|(name, value)| (name.into(), value.into())).collect::<BTreeMap<_, _>>())
}
