//! A simulated disk, as unkind as the `Disk` and `File` traits allow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io, thread};

use btrlog_kv::internal::{Disk, File, OptionsExt, names};
use btrlog_kv::{Db, Options, Result};

use crate::dice::Dice;
use crate::file::{BLOCK, SimFile};
use crate::tally::Tally;

/// Stands for the directory where a file's name is expected.
pub const DIRECTORY: &str = ".";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read,
    Write,
    /// It also stands for a change of size, and a removal.
    Trim,
    Sync,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Unsynced changes are dropped, reordered and torn. Every later call of the old handles fails.
    PowerCut,
    /// The old handles fail too, but unsynced changes stay as they are, for a later power cut.
    Kill,
    /// One call fails. A write may be partly done, and a sync may lose its data.
    Error(io::ErrorKind),
    /// One call succeeds, and does nothing.
    Lost,
}

const FULL: Fault = Fault::Error(io::ErrorKind::StorageFull);

/// A fault that waits for a certain call.
#[derive(Clone, Copy, Debug)]
pub struct Trap {
    pub fault: Fault,
    pub calls: &'static [Call],
    /// `None` is any.
    pub file: Option<&'static str>,
    /// How many such calls go through first.
    pub after: usize,
}

impl Trap {
    /// Reads are left out, since a crash at one is the same as a crash at the next change.
    pub fn at_change(fault: Fault, after: usize) -> Trap {
        Trap { fault, calls: &[Call::Write, Call::Trim, Call::Sync], file: None, after }
    }
}

#[derive(Clone)]
struct State {
    dice: Dice,
    files: BTreeMap<String, SimFile>,
    unsynced_names: BTreeSet<String>,
    /// A power cut may bring them back.
    removed: BTreeMap<String, SimFile>,
    written: BTreeMap<String, usize>,
    /// Handles from before the last crash have a lower one.
    life: u64,
    trap: Option<Trap>,
    faults: u64,
    /// Where a trap has last sprung.
    struck: Option<(String, Call)>,
    capacity: Option<usize>,
    deaf_to_syncs_of: Option<&'static str>,
    sync_time: Duration,
    can_allocate: bool,
    tally: Tally,
}

impl State {
    fn file(&mut self, name: &str) -> &mut SimFile {
        self.files.get_mut(name).expect("the file exists")
    }

    fn space(&self) -> usize {
        self.files.values().map(SimFile::space).sum()
    }

    fn spring(&mut self, name: &str, call: Call) -> Option<Fault> {
        let trap = self.trap.as_mut()?;
        if !trap.calls.contains(&call) || trap.file.is_some_and(|file| file != name) {
            return None;
        }
        if trap.after > 0 {
            trap.after -= 1;
            return None;
        }
        (self.faults, self.struck) = (self.faults + 1, Some((name.into(), call)));
        self.trap.take().map(|trap| trap.fault)
    }

    /// How much of a change finds room.
    fn fitting(&mut self, name: &str, offset: usize, length: usize) -> usize {
        let Some(room) = self.capacity.map(|capacity| capacity.saturating_sub(self.space())) else { return length };
        let fitting = self.file(name).fitting(offset, length, room);
        if fitting < length {
            self.faults += 1;
            self.tally.note("writes without room", true);
        }
        fitting
    }

    /// The result of a call that has done what its fault allows.
    fn conclude(&mut self, fault: Option<Fault>) -> io::Result<()> {
        match fault {
            None | Some(Fault::Lost) => Ok(()),
            Some(Fault::Error(kind)) => Err(io::Error::new(kind, "a simulated failure")),
            Some(crash) => {
                self.crash(crash);
                Err(io::Error::other("a simulated crash"))
            }
        }
    }

    fn crash(&mut self, fault: Fault) {
        (self.life, self.trap) = (self.life + 1, None);
        self.tally.note("crashes", true);
        self.tally.note(if fault == Fault::Kill { "kills" } else { "power cuts" }, true);
        if fault == Fault::Kill {
            return;
        }
        for name in std::mem::take(&mut self.unsynced_names) {
            if self.dice.percent(50) {
                self.files.remove(&name);
                self.tally.note("lost names", true);
            }
        }
        for (name, file) in std::mem::take(&mut self.removed) {
            if self.dice.percent(50) {
                self.files.insert(name, file);
            }
        }
        for file in self.files.values_mut() {
            file.scatter(&mut self.dice, &mut self.tally);
            file.drop_cache();
        }
    }

    fn sync(&mut self, name: &str) {
        match name {
            _ if self.deaf_to_syncs_of == Some(name) => {}
            DIRECTORY => (self.unsynced_names, self.removed) = Default::default(),
            _ => self.file(name).sync(),
        }
    }
}

pub struct SimDisk(Arc<Mutex<State>>);

impl SimDisk {
    pub fn new(dice: &mut Dice) -> SimDisk {
        SimDisk(Arc::new(Mutex::new(State {
            dice: dice.split(),
            files: BTreeMap::new(),
            unsynced_names: BTreeSet::new(),
            removed: BTreeMap::new(),
            written: BTreeMap::new(),
            life: 0,
            trap: None,
            faults: 0,
            struck: None,
            capacity: None,
            deaf_to_syncs_of: None,
            sync_time: Duration::ZERO,
            can_allocate: true,
            tally: Tally::default(),
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An independent disk with the same contents, and no trap or limit.
    pub fn fork(&self) -> SimDisk {
        SimDisk(Arc::new(Mutex::new(State { trap: None, capacity: None, ..self.state().clone() })))
    }

    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Handle { disk: SimDisk(self.0.clone()), life: self.state().life, name: DIRECTORY.into() })
    }

    pub fn open(&self, options: &Options) -> Result<Db> {
        options.clone().disk(self.mount()).open("simulated")
    }

    pub fn read(&self, options: &Options) -> Result<Db> {
        options.clone().disk(self.mount()).open_read_only("simulated")
    }

    pub fn set_trap(&self, trap: Option<Trap>) {
        self.state().trap = trap;
    }

    pub fn crash(&self, fault: Fault) {
        self.state().crash(fault);
    }

    pub fn crashes(&self) -> u64 {
        self.state().life
    }

    /// Traps that have sprung, and writes that have found no room.
    pub fn faults(&self) -> u64 {
        self.state().faults
    }

    /// Whether the last trap has sprung at a call that only a checkpoint makes.
    pub fn has_struck_a_checkpoint(&self) -> bool {
        self.state().struck.as_ref().is_some_and(|(name, call)| {
            name == names::SUPER || names::MAPS.contains(&&**name) || name == names::PACKED && *call == Call::Sync
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.state().files.keys().cloned().collect()
    }

    /// The bytes that one file takes, and its size.
    pub fn space_of(&self, name: &str) -> (usize, usize) {
        self.state().files.get(name).map_or((0, 0), |file| (file.space(), file.size()))
    }

    /// The bytes that have been written to a file.
    pub fn written_to(&self, name: &str) -> usize {
        self.state().written.get(name).copied().unwrap_or(0)
    }

    /// The bytes that all files take.
    pub fn space(&self) -> usize {
        self.state().space()
    }

    pub fn set_capacity(&self, bytes: Option<usize>) {
        self.state().capacity = bytes;
    }

    /// Lets other threads run during a sync, which does not cover what they write meanwhile.
    pub fn slow_syncs(&self) {
        self.state().sync_time = Duration::from_micros(50);
    }

    /// Like NFS before version 4.2, it can neither make holes nor set room aside.
    pub fn lack_fallocate(&self) {
        self.state().can_allocate = false;
    }

    pub fn ignore_syncs_of(&self, name: &'static str) {
        self.state().deaf_to_syncs_of = Some(name);
    }

    pub fn contents(&self, name: &str) -> Vec<u8> {
        let mut state = self.state();
        let mut bytes = vec![0; state.file(name).size()];
        state.file(name).read(0, &mut bytes);
        bytes
    }

    pub fn flip(&self, name: &str, offset: usize, bit: usize) {
        self.state().file(name).flip(offset, bit);
    }

    /// A place for a flip that is likely to matter. `None` if the file is missing or empty.
    pub fn telling_offset(&self, name: &str, dice: &mut Dice) -> Option<usize> {
        self.state().files.get(name)?.telling_offset(dice)
    }

    pub fn tally(&self) -> Tally {
        self.state().tally.clone()
    }
}

/// Of a file, or of the directory.
struct Handle {
    disk: SimDisk,
    life: u64,
    name: String,
}

impl Handle {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.disk.state())
            .filter(|state| state.life == self.life)
            .ok_or_else(|| io::Error::other("it has crashed"))
    }

    fn assert_aligned(&self, numbers: &[usize]) {
        assert!(numbers.iter().all(|number| number % BLOCK == 0), "unaligned I/O on {}: {numbers:?}", self.name);
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the simulated {:?}", self.name)
    }
}

impl Disk for Handle {
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut state = self.state()?;
        if !state.files.contains_key(name) {
            state.files.insert(name.into(), SimFile::default());
            state.unsynced_names.insert(name.into());
        }
        Ok(Arc::new(Handle { disk: SimDisk(self.disk.0.clone()), life: self.life, name: name.into() }))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.state()?.files.contains_key(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let mut state = self.state()?;
        let fault = state.spring(name, Call::Trim);
        if fault.is_none() {
            let file = state.files.remove(name).ok_or(io::ErrorKind::NotFound)?;
            state.removed.insert(name.into(), file);
        }
        state.conclude(fault)
    }

    fn sync(&self) -> io::Result<()> {
        File::sync(self)
    }
}

impl File for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.state()?.file(&self.name).size() as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let offset = offset as usize;
        self.assert_aligned(&[offset, buffer.len(), buffer.as_ptr().addr()]);
        let mut state = self.state()?;
        if let fault @ Some(_) = state.spring(&self.name, Call::Read) {
            buffer.fill(0xee);
            return state.conclude(fault);
        }
        let file = state.file(&self.name);
        if offset + buffer.len() > file.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        file.read(offset, buffer);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let offset = offset as usize;
        self.assert_aligned(&[offset, bytes.len(), bytes.as_ptr().addr()]);
        let mut state = self.state()?;
        let mut fault = state.spring(&self.name, Call::Write);
        let mut length = match fault {
            None | Some(Fault::PowerCut) => bytes.len(),
            Some(Fault::Lost) => 0,
            Some(Fault::Kill | Fault::Error(_)) => state.dice.below(bytes.len() / BLOCK + 1) * BLOCK,
        };
        let is_in_hole = state.can_allocate && state.file(&self.name).fitting(offset, length, 0) < length;
        state.tally.note("packed writes into holes", is_in_hole && self.name == names::PACKED);
        let fitting = state.fitting(&self.name, offset, length);
        if fitting < length {
            (length, fault) = (fitting, fault.or(Some(FULL)));
        }
        state.file(&self.name).write(offset, &bytes[..length]);
        *state.written.entry(self.name.clone()).or_default() += length;
        state.conclude(fault)
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.assert_aligned(&[size as usize]);
        let mut state = self.state()?;
        let fault = state.spring(&self.name, Call::Trim);
        if fault.is_none() || state.dice.percent(50) {
            state.file(&self.name).set_size(size as usize);
        }
        state.conclude(fault)
    }

    fn trim(&self, offset: u64, length: u64) -> io::Result<()> {
        self.assert_aligned(&[offset as usize, length as usize]);
        let mut state = self.state()?;
        let fault = state.spring(&self.name, Call::Trim);
        if state.can_allocate && (fault.is_none() || state.dice.percent(50)) {
            state.file(&self.name).trim(offset as usize, length as usize);
        }
        state.conclude(fault)
    }

    fn allocate(&self, offset: u64, length: u64) -> io::Result<()> {
        let (offset, length) = (offset as usize, length as usize);
        self.assert_aligned(&[offset, length]);
        let mut state = self.state()?;
        if !state.can_allocate {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let fitting = state.fitting(&self.name, offset, length);
        state.file(&self.name).allocate(offset, fitting);
        state.conclude((fitting < length).then_some(FULL))
    }

    fn next_hole(&self, offset: u64) -> io::Result<u64> {
        Ok(self.state()?.file(&self.name).next_hole(offset as usize) as u64)
    }

    fn sync(&self) -> io::Result<()> {
        let mut guard = self.state()?;
        let state = &mut *guard;
        let fault = state.spring(&self.name, Call::Sync);
        match (fault, state.files.get_mut(&self.name)) {
            (None, _) => state.sync(&self.name),
            (Some(Fault::PowerCut | Fault::Kill), _) if state.dice.percent(20) => state.sync(&self.name),
            // As on Linux, the next sync succeeds, and reads may go on seeing what will never be durable.
            (Some(Fault::Error(_)), Some(file)) => {
                state.tally.note("failed syncs", true);
                file.scatter(&mut state.dice, &mut state.tally);
                if state.dice.percent(50) {
                    file.drop_cache();
                }
            }
            _ => {}
        }
        let (result, time) = (state.conclude(fault), state.sync_time);
        drop(guard);
        thread::sleep(time);
        result
    }
}
