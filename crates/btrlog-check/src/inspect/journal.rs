//! A journal, through the recovery that a node runs at its start.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use btrlog_io::FILLER;
use btrlog_proto::format::newer;
use btrlog_proto::journal::{self, BLOCK_SIZE, Census, Entry, Findings, Geometry, Holding, Label, Recovered, Recovery};
use btrlog_proto::node::JournalInfo;
use btrlog_proto::{ErrorKind, LogId, Nonce, Result};

use super::source::{START_SIZE, Source};
use super::{Remarks, layout};

#[derive(Debug)]
pub struct Journal {
    pub nonce: Nonce,
    pub regions: Vec<Region>,
    pub logs: BTreeMap<LogId, Holding>,
    pub(super) source: Source,
}

#[derive(Clone, Debug)]
pub struct Region {
    pub offset: u64,
    pub geometry: Geometry,
    pub trusted_from: u64,
    pub findings: Findings,
}

impl Journal {
    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// The size of the file or the device.
    pub fn size(&self) -> u64 {
        self.source.size
    }
}

pub(super) fn is_recognised(source: &Source) -> bool {
    let start = source.start();
    journal::has_magic(start) || journal::owner(start).is_some() || journal::newer_version(start).is_some()
}

fn refuse_newer(version: Option<u8>) -> Result<()> {
    version.map_or(Ok(()), |version| Err(newer::refusal("the journal", version)))
}

pub(super) fn read(source: Source, info: Option<&JournalInfo>, remarks: &mut Remarks) -> Result<Option<Journal>> {
    refuse_newer(journal::newer_version(source.start()))?;
    let region =
        |(offset, geometry), trusted_from| Region { offset, geometry, trusted_from, findings: Findings::default() };
    let mut regions: Vec<_> = match (info, journal::owner(source.start())) {
        (Some(info), owner) if owner.is_none_or(|nonce| nonce == info.nonce) => {
            info.regions().zip(&info.trusted_from).map(|(place, trusted_from)| region(place, *trusted_from)).collect()
        }
        (_, Some(nonce)) => {
            if info.is_some() {
                remarks.problem(format!("{} is another node's journal", source.path.display()));
            }
            remarks.note("no identity file describes this journal, so damage that its node has got over counts as new");
            let (size, count) = layout::discover(&source, nonce)?;
            let place = |index: u64| (index * size, Geometry::new(Nonce(nonce.0.wrapping_add(index)), size));
            (0..count as u64).map(|index| region(place(index), 0)).collect()
        }
        (_, None) => {
            remarks.problem("the journal has no intact block in its first MiB, and no identity file describes it");
            return Ok(None);
        }
    };
    let needed = regions.last().map_or(0, |last| last.offset + last.geometry.size());
    if source.size < needed {
        remarks.problem(format!("the journal is cut short: it has {} bytes, and needs {needed}", source.size));
    }
    let mut census = Census::default();
    for (index, region) in regions.iter_mut().enumerate().filter(|(_, region)| region.offset < source.size) {
        region.examine(&source, |entry| census.add(index, entry))?;
        region.report(index, remarks);
    }
    let logs = census.finish();
    for (id, _) in logs.iter().filter(|(_, log)| log.state.is_none() && !log.held.ranges().is_empty()) {
        remarks.note(format!("log {id} has records but no state, so a node would drop them"));
    }
    Ok(Some(Journal { nonce: regions[0].geometry.nonce, regions, logs, source }))
}

impl Region {
    /// Hands each of the region's entries to `visit`, and returns `None` if that stopped early.
    pub(super) fn recover(
        &self,
        source: &Source,
        mut visit: impl FnMut(Entry<'_>) -> ControlFlow<()>,
    ) -> Result<Option<Recovered>> {
        let mut recovery = Recovery::new(self.geometry, self.trusted_from);
        let mut buffer = vec![0; START_SIZE];
        let mut goes_on = true;
        while goes_on && let Some((offset, size)) = recovery.poll_read(buffer.len()) {
            source.read_blocks(self.offset + offset, &mut buffer[..size])?;
            recovery.handle_read(&buffer[..size], |entry, _| goes_on = goes_on && visit(entry).is_continue());
        }
        let recovered = goes_on.then(|| recovery.finish());
        refuse_newer(recovered.as_ref().and_then(|it| it.newer_version))?;
        Ok(recovered)
    }

    fn examine(&mut self, source: &Source, mut visit: impl FnMut(Entry<'_>)) -> Result<()> {
        let run = |visit: &mut dyn FnMut(Entry<'_>)| {
            let visit = |entry: Entry<'_>| {
                visit(entry);
                ControlFlow::Continue(())
            };
            self.recover(source, visit).map(|recovered| recovered.expect("it did not break"))
        };
        let Recovered { is_damaged, mut findings, .. } = run(&mut visit)?;
        // A running node overwrites blocks between the two passes of a recovery, which looks like damage.
        if is_damaged && run(&mut |_| {})?.findings.damaged != findings.damaged {
            return Err(ErrorKind::Conflict.because("the journal changes as it is read; stop its node first"));
        }
        // Recovery has no reason to read a torn block that nothing intact follows.
        let (end, mut block) = (findings.replayed.end, [0; BLOCK_SIZE]);
        source.read_blocks(self.offset + self.geometry.offset(end), &mut block)?;
        let is_cut = self.offset + self.geometry.offset(end) + BLOCK_SIZE as u64 > source.size;
        if findings.torn.is_empty()
            && !is_damaged
            && !is_cut
            && Label::read(&block).is_none()
            && block != [FILLER; BLOCK_SIZE]
        {
            findings.torn = end..end + 1;
        }
        self.findings = findings;
        Ok(())
    }

    fn report(&self, index: usize, remarks: &mut Remarks) {
        let Findings { witnesses, is_overrun, damaged, damaged_count, forgiven_count, torn, .. } = &self.findings;
        let place = |blocks: &Range<u64>| {
            let offset = self.offset + self.geometry.offset(blocks.start);
            match blocks.end - blocks.start {
                1 => format!("region {index}: block {} at byte {offset} is", blocks.start),
                _ => format!("region {index}: blocks {}..{} from byte {offset} are", blocks.start, blocks.end - 1),
            }
        };
        match witnesses {
            0 => remarks.problem(format!("region {index}: both witness blocks at byte {} are damaged", self.offset)),
            1 => {
                remarks.note(format!("region {index}: one of the two witness blocks is unreadable, which is harmless"))
            }
            _ => {}
        }
        if *is_overrun {
            remarks.problem(format!("region {index}: blocks that are still needed have been overwritten"));
        }
        for blocks in damaged.ranges() {
            remarks.problem(format!("{} damaged", place(blocks)));
        }
        let unlisted = damaged_count - damaged.ranges().iter().map(|it| it.end - it.start).sum::<u64>();
        if unlisted > 0 {
            remarks.problem(format!("region {index}: {unlisted} more blocks are damaged"));
        }
        if *forgiven_count > 0 {
            remarks.note(format!("region {index}: blocks lost under an earlier identity: {forgiven_count}"));
        }
        if !torn.is_empty() {
            remarks.note(format!("{} torn: a write was interrupted, and was never acknowledged", place(torn)));
        }
    }
}
