//! The bytes of each frame.

use std::time::Duration;

use bytes::BufMut;

use super::frame::{Held, Renewal, Renewed, Watch};
use super::{Assignment, Body, Fetch, Frame, Holdings, NodeLoad, Ranges, Refusal};
use crate::format::codec::{self, Input};
use crate::format::manifest::{Member, OpenEpoch};
use crate::format::name::LogName;
use crate::format::quota::Limit;
use crate::format::record::{self, Stamp};
use crate::{Epoch, KeyId, LogId, NodeId, Nonce, SessionId};

impl Ranges {
    fn encode(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|range| put_words(out, [range.start, range.end]));
    }

    #[inline(always)]
    fn decode(input: &mut Input<'_>) -> Option<Ranges> {
        let mut list = Ranges::default();
        while !input.0.is_empty() {
            *list.ranges.get_mut(list.count)? =
                Some((input.u64()?, input.u64()?)).filter(|(start, end)| start < end)?;
            list.count += 1;
        }
        Some(list)
    }
}

fn put_words<const N: usize>(out: &mut Vec<u8>, words: [u64; N]) {
    out.put_slice(words.map(u64::to_le_bytes).as_flattened());
}

fn put_name(out: &mut Vec<u8>, name: &str) {
    out.put_u8(name.len() as u8);
    out.put_slice(name.as_bytes());
}

fn name<'a>(input: &mut Input<'a>) -> Option<&'a str> {
    let size = input.u8()?;
    std::str::from_utf8(input.bytes(size.into())?).ok()
}

impl Assignment {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.open.nonce.0);
        put_name(out, self.name.as_str());
        out.put_u64_le(self.open.first.0);
        out.put_u8(self.open.write_quorum as u8);
        out.put_u8(self.open.members.len() as u8);
        for member in &self.open.members {
            out.put_u64_le(member.id.0);
            codec::put_address(out, member.address);
        }
    }

    pub(crate) fn encoded_size(&self) -> usize {
        19 + self.name.as_str().len() + self.open.members.len() * (8 + codec::ADDRESS_SIZE)
    }

    /// Leaves the check of the members to the caller: a journal keeps none for a closed epoch.
    pub(crate) fn decode(input: &mut Input<'_>, epoch: Epoch) -> Option<Assignment> {
        let nonce = Nonce(input.u64()?);
        Assignment::decode_after(nonce, input, epoch)
    }

    /// Decodes what follows the nonce, which is all that a journal of version 1 has.
    pub(crate) fn decode_after(nonce: Nonce, input: &mut Input<'_>, epoch: Epoch) -> Option<Assignment> {
        let name = LogName::new(name(input)?).ok()?;
        let first = input.record_lsn()?;
        let write_quorum = input.u8()?.into();
        let members = (0..input.u8()?)
            .map(|_| Some(Member { id: NodeId(input.u64()?), address: input.address()?, zone: None }))
            .collect::<Option<_>>()?;
        Some(Assignment { name, open: OpenEpoch { epoch, nonce, first, members, write_quorum } })
    }
}

impl Fetch {
    fn encode(&self, out: &mut Vec<u8>) {
        put_words(out, [self.from.0, self.through.0]);
        [self.serial, self.offset, self.size_max].into_iter().for_each(|field| out.put_u32_le(field));
    }

    fn decode(input: &mut Input<'_>) -> Option<Fetch> {
        let from = input.record_lsn()?;
        let through = input.lsn()?;
        Some(Fetch { from, through, serial: input.u32()?, offset: input.u32()?, size_max: input.u32()? })
    }
}

impl<'a> Frame<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_slice(&[0; 3]);
        out.put_u32_le(self.task);
        put_words(out, [self.stamp.log.0, self.stamp.epoch.0]);
        out[start + 2] = self.body.encode(out);
        let size = (out.len() - start) as u16;
        out[start..start + 2].copy_from_slice(&size.to_le_bytes());
    }

    /// The size of the encoded frame that starts `bytes`.
    pub(crate) fn encoded_size(bytes: &[u8]) -> Option<usize> {
        Input(bytes).u16().map(usize::from)
    }

    // Inlined with its callees, so that a frame is built where it is used and not copied there.
    #[inline(always)]
    pub(crate) fn decode(frames: &mut Input<'a>) -> Option<Frame<'a>> {
        let mut input = Input(frames.bytes(Frame::encoded_size(frames.0)?)?);
        let _size = input.u16()?;
        let kind = input.u8()?;
        let task = input.u32()?;
        let stamp = Stamp { log: LogId(input.u64()?), epoch: Epoch(input.u64()?) };
        let body = Body::decode(kind, &mut input, stamp.epoch)?;
        if input.0.is_empty() { Some(Frame { task, stamp, body }) } else { None }
    }
}

impl<'a> Body<'a> {
    /// Returns the frame's kind.
    fn encode(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Body::Open(assignment) => {
                assignment.encode(out);
                1
            }
            Body::Append { nonce, commit, first, records } => {
                put_words(out, [nonce.0, commit.0, first.0]);
                out.put_slice(records);
                2
            }
            Body::Fragment { nonce, commit, lsn, size, offset, bytes } => {
                put_words(out, [nonce.0, commit.0, lsn.0]);
                out.put_u32_le(*size);
                out.put_u32_le(*offset);
                out.put_slice(bytes);
                3
            }
            Body::Commit { nonce, commit } => {
                put_words(out, [nonce.0, commit.0]);
                4
            }
            Body::Bind { nonce, lease } => {
                put_words(out, [nonce.0, lease.0]);
                17
            }
            Body::Renew(Renewal { lease, incarnation, seen, sent_at }) => {
                put_words(out, [lease.0, incarnation.unwrap_or_default().0, *seen, *sent_at]);
                18
            }
            Body::Bound(incarnation) => {
                out.put_u64_le(incarnation.0);
                78
            }
            Body::Renewed(Renewed { lease, incarnation, sent_at, seen, has_more, ended }) => {
                put_words(out, [lease.0, incarnation.unwrap_or_default().0, *seen, *sent_at]);
                out.put_u8((*has_more).into());
                out.put_slice(ended);
                79
            }
            Body::Probe(assignment, fetch) => {
                assignment.encode(out);
                fetch.encode(out);
                5
            }
            Body::Read { name, nonce, fetch, watch } => {
                put_name(out, name);
                out.put_u64_le(nonce.0);
                fetch.encode(out);
                out.put_u8(*watch as u8);
                6
            }
            Body::Inquire(name) => {
                put_name(out, name);
                15
            }
            Body::Beat { from, region, position } => {
                put_words(out, [from.0, *position]);
                out.put_u16_le(*region);
                16
            }
            Body::Held(Held { assignment, commit, last }) => {
                put_words(out, [assignment.open.epoch.0, commit.0, last.0]);
                assignment.encode(out);
                76
            }
            Body::Recalled { region, position } => {
                out.put_u64_le(*position);
                out.put_u16_le(*region);
                77
            }
            Body::Closed(name) => {
                put_name(out, name);
                7
            }
            Body::Archived { name, floor, by } => {
                put_name(out, name);
                put_words(out, [floor.0, by.0]);
                8
            }
            Body::Ping => 9,
            Body::Flushing(name) => {
                put_name(out, name);
                12
            }
            Body::Refresh(revision) => {
                out.put_u64_le(*revision);
                13
            }
            Body::Voucher { session, key } => {
                put_words(out, [session.0, key.0]);
                14
            }
            Body::Relay { to, number, port, session } => {
                put_words(out, [to.0, *number, session.0]);
                out.put_u16_le(*port);
                10
            }
            Body::Origin(address) => {
                codec::put_address(out, *address);
                11
            }
            Body::Receipt(numbers) => {
                numbers.encode(out);
                64
            }
            Body::Ack { floor, commit, held } => {
                put_words(out, [floor.0, commit.0]);
                held.encode(out);
                65
            }
            Body::Refused(Refusal::Busy(lsn)) => {
                out.put_u64_le(lsn.0);
                66
            }
            Body::Refused(Refusal::Sealed) => 67,
            Body::Refused(Refusal::Superseded) => 68,
            Body::Refused(Refusal::Unknown) => 69,
            Body::Refused(Refusal::Denied) => 73,
            Body::Refused(Refusal::Foreign) => 75,
            Body::Refused(Refusal::Limited { lsn, limit, wait }) => {
                out.put_u64_le(lsn.0);
                out.put_u8(*limit as u8);
                out.put_u32_le(wait.as_micros().try_into().unwrap_or(u32::MAX));
                74
            }
            Body::Data { serial, offset, bytes } => {
                out.put_u32_le(*serial);
                out.put_u32_le(*offset);
                out.put_slice(bytes);
                70
            }
            Body::Summary {
                serial,
                sent,
                holdings: Holdings { from, floor, commit, held, last, is_sure, is_final, silence },
            } => {
                out.put_u32_le(*serial);
                out.put_u32_le(*sent);
                put_words(out, [from.0, floor.0, commit.0, held.start.0, held.end.0, last.0]);
                out.put_slice(&[u8::from(*is_sure), u8::from(*is_final)]);
                out.put_u32_le(silence.as_millis().try_into().unwrap_or(u32::MAX));
                71
            }
            Body::Load(load) => {
                put_words(out, [load.journal_size, load.journal_used, load.unarchived_size]);
                put_words(out, [load.open_logs, load.write_quorum_max, load.junk_datagrams, load.busy_replies]);
                out.put_u64_le(load.throttled_log.unwrap_or_default().0);
                out.put_u8(load.refuses_logs.into());
                put_words(out, [load.threads, load.log_moves, load.revision, load.mark.0, load.forgettings]);
                72
            }
        }
    }

    #[inline(always)]
    fn decode(kind: u8, input: &mut Input<'a>, epoch: Epoch) -> Option<Body<'a>> {
        let assignment = |input: &mut Input<'_>| Assignment::decode(input, epoch).filter(|it| it.open.is_consistent());
        let incarnation = |input: &mut Input<'_>| input.u64().map(|word| (word != 0).then_some(Nonce(word)));
        Some(match kind {
            1 => Body::Open(assignment(input)?),
            2 => Body::Append {
                nonce: Nonce(input.u64()?),
                commit: input.lsn()?,
                first: input.record_lsn()?,
                records: input.rest(),
            },
            3 => {
                let nonce = Nonce(input.u64()?);
                let commit = input.lsn()?;
                let lsn = input.record_lsn()?;
                let size = input.u32()?;
                let offset = input.u32()?;
                let bytes = input.rest();
                let inside = !bytes.is_empty() && offset as usize + bytes.len() <= size as usize;
                let valid = inside && size as usize <= record::ENCODED_SIZE_MAX;
                valid.then_some(Body::Fragment { nonce, commit, lsn, size, offset, bytes })?
            }
            4 => Body::Commit { nonce: Nonce(input.u64()?), commit: input.lsn()? },
            5 => Body::Probe(assignment(input)?, Fetch::decode(input)?),
            6 => Body::Read {
                name: name(input)?,
                nonce: Nonce(input.u64()?),
                fetch: Fetch::decode(input)?,
                watch: *[Watch::No, Watch::News, Watch::Urgent].get(usize::from(input.u8()?))?,
            },
            7 => Body::Closed(name(input)?),
            8 => Body::Archived { name: name(input)?, floor: input.lsn()?, by: NodeId(input.u64()?) },
            9 => Body::Ping,
            10 => Body::Relay {
                to: NodeId(input.u64()?),
                number: input.u64()?,
                session: SessionId(input.u64()?),
                port: input.u16()?,
            },
            11 => Body::Origin(input.address()?),
            12 => Body::Flushing(name(input)?),
            13 => Body::Refresh(input.u64()?),
            14 => Body::Voucher { session: SessionId(input.u64()?), key: KeyId(input.u64()?) },
            15 => Body::Inquire(name(input)?),
            16 => Body::Beat { from: NodeId(input.u64()?), position: input.u64()?, region: input.u16()? },
            17 => Body::Bind { nonce: Nonce(input.u64()?), lease: Nonce(input.u64()?) },
            18 => Body::Renew(Renewal {
                lease: Nonce(input.u64()?),
                incarnation: incarnation(input)?,
                seen: input.u64()?,
                sent_at: input.u64()?,
            }),
            64 => Body::Receipt(Ranges::decode(input)?),
            65 => Body::Ack { floor: input.lsn()?, commit: input.lsn()?, held: Ranges::decode(input)? },
            66 => Body::Refused(Refusal::Busy(input.lsn()?)),
            67 => Body::Refused(Refusal::Sealed),
            68 => Body::Refused(Refusal::Superseded),
            69 => Body::Refused(Refusal::Unknown),
            70 => Body::Data { serial: input.u32()?, offset: input.u32()?, bytes: input.rest() },
            71 => Body::Summary {
                serial: input.u32()?,
                sent: input.u32()?,
                holdings: Holdings {
                    from: input.lsn()?,
                    floor: input.lsn()?,
                    commit: input.lsn()?,
                    held: input.lsn()?..input.lsn()?,
                    last: input.lsn()?,
                    is_sure: input.flag()?,
                    is_final: input.flag()?,
                    silence: Duration::from_millis(input.u32()?.into()),
                },
            },
            72 => Body::Load(NodeLoad {
                journal_size: input.u64()?,
                journal_used: input.u64()?,
                unarchived_size: input.u64()?,
                open_logs: input.u64()?,
                write_quorum_max: input.u64()?,
                junk_datagrams: input.u64()?,
                busy_replies: input.u64()?,
                throttled_log: Some(LogId(input.u64()?)).filter(|log| log.0 != 0),
                refuses_logs: input.flag()?,
                threads: input.u64()?,
                log_moves: input.u64()?,
                revision: input.u64()?,
                mark: Nonce(input.u64()?),
                forgettings: input.u64()?,
            }),
            73 => Body::Refused(Refusal::Denied),
            74 => Body::Refused(Refusal::Limited {
                lsn: input.lsn()?,
                limit: *Limit::ALL.get(usize::from(input.u8()?))?,
                wait: Duration::from_micros(input.u32()?.into()),
            }),
            75 => Body::Refused(Refusal::Foreign),
            76 => {
                let epoch = Epoch(input.u64()?);
                let commit = input.lsn()?;
                let last = input.lsn()?;
                let assignment = Assignment::decode(input, epoch)
                    .filter(|it| it.open.members.is_empty() || it.open.is_consistent())?;
                Body::Held(Held { assignment, commit, last })
            }
            77 => Body::Recalled { position: input.u64()?, region: input.u16()? },
            78 => Body::Bound(Nonce(input.u64()?)),
            79 => Body::Renewed(Renewed {
                lease: Nonce(input.u64()?),
                incarnation: incarnation(input)?,
                seen: input.u64()?,
                sent_at: input.u64()?,
                has_more: input.flag()?,
                ended: Some(input.rest()).filter(|ended| ended.len() % 16 == 0)?,
            }),
            _ => return None,
        })
    }
}
