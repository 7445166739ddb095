//! Keys, and the Noise sessions that authenticate and encrypt datagrams. `docs/operating/security.md` has the threat
//! model.
//!
//! A client's `Dialer` sends a hello to each port that it uses, and that thread's `Listener` answers with a welcome.
//! Both then hold a [`Session`]. A node finds a key from the cluster's secret and the key's scope, so it keeps none.
//!
//! Ephemeral keys and session ids come from the operating system, never from the seeded [`Rng`](crate::Rng), whose
//! outputs can be predicted. Their values change no behaviour, so a simulation still replays.

pub(crate) mod handshake;
mod key;
mod key_file;
mod listener;
mod replay;
pub(crate) mod session;

pub use key::{Key, Keyring, Rights, Scope, Secret, Secrets};
pub use key_file::{KEY_FILE_SIZE_MAX, KeyFile};
pub use listener::Handshakes;
pub(crate) use listener::Listener;
pub use session::Session;

fn random<const N: usize>() -> [u8; N] {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    bytes.expect("the operating system has randomness").expose()
}
