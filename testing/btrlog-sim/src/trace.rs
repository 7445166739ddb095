//! Datagrams as text, for replaying a seed.

use btrlog_proto::wire::{Body, Envelope};

pub(crate) fn describe(bytes: &[u8]) -> String {
    let datagram = match Envelope::parse(bytes) {
        Some(Envelope::Clear(datagram)) => datagram,
        Some(Envelope::Hello(_)) => return "Hello".into(),
        Some(Envelope::Welcome(_)) => return "Welcome".into(),
        Some(Envelope::Notice(notice)) => return format!("Notice {:?}", notice.reason),
        Some(Envelope::EncryptedRequest(_) | Envelope::EncryptedReply(_)) => {
            return format!("{} sealed bytes", bytes.len());
        }
        Some(Envelope::Foreign) | None => return "junk".into(),
    };
    let frames = datagram.flatten().map(|frame| {
        let body = match frame.body {
            Body::Append { commit, first, records, .. } => {
                format!("Append from {first}, {} bytes, commit {commit}", records.len())
            }
            Body::Fragment { lsn, offset, size, .. } => format!("Fragment of {lsn} at {offset} of {size}"),
            Body::Data { offset, bytes, .. } => format!("Data at {offset}, {} bytes", bytes.len()),
            Body::Ack { floor, commit, held } => {
                format!("Ack {:?}, floor {floor}, commit {commit}", held.iter().collect::<Vec<_>>())
            }
            Body::Receipt(numbers) => return format!("Receipt {:?}", numbers.iter().collect::<Vec<_>>()),
            Body::Open(_) => "Open".into(),
            Body::Probe(_, fetch) => format!("Probe {fetch:?}"),
            body => format!("{body:?}"),
        };
        format!("{:.4}@{} {body}", frame.stamp.log.to_string(), frame.stamp.epoch)
    });
    format!("{:?} {}", datagram.header.direction, frames.collect::<Vec<_>>().join("; "))
}
