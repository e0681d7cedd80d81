//! The MADs that would end a process's connections to other hosts, kept where they outlive it.
//!
//! They are in a memfd, with a slot for each connection. At its first such connection, the process
//! passes that file and the read end of a pipe to each [`Disconnector`](super::Disconnector) of its
//! fabric. The pipe hangs up when the process dies. It holds one byte, and whoever reads that byte
//! sends the MADs.

use super::ports::FORMAT;
use super::remote::CommId;
use bnxt_re_backend::Gid;
use bnxt_re_emulator::fabric::{Fabric, Listener};
use bnxt_re_os::{CloseOnFork, check_file_size, uncancelled};
use nix::fcntl::OFlag;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

/// It divides a page, so a process that is killed writes all of a slot or none.
const SLOT_BYTES: usize = 512;

/// The start of the name of each disconnector's socket.
pub fn socket_prefix() -> String {
    format!("disconnector-{FORMAT}-")
}

/// The names of the disconnectors' sockets. Some may be dead.
pub fn socket_names(fabric: &Fabric) -> io::Result<Vec<String>> {
    let names = fabric.path().read_dir()?.flatten().flat_map(|it| it.file_name().into_string());
    Ok(names.filter(|name| name.starts_with(&socket_prefix())).collect())
}

/// An encoded MAD, with the NIC that is to send it.
#[derive(Serialize, Deserialize)]
pub struct ExitRecord {
    pub device: u8,
    pub source: Gid,
    pub destination: Gid,
    pub mad: Vec<u8>,
}

impl ExitRecord {
    /// The records in a dead process's file.
    #[cfg(feature = "roce")]
    pub fn read_all(file: &File) -> Vec<Self> {
        let (mut records, mut slot, mut at) = (Vec::new(), [0; SLOT_BYTES], 0);
        while file.read_exact_at(&mut slot, at).is_ok() {
            records.extend(postcard::from_bytes::<Option<Self>>(&slot).ok().flatten());
            at += SLOT_BYTES as u64;
        }
        records
    }
}

struct Registration {
    file: CloseOnFork<File>,
    _pipe: CloseOnFork<OwnedFd>,
}

impl Registration {
    /// `None` if the fabric has no disconnector.
    fn open(fabric: &Fabric) -> io::Result<Option<Self>> {
        let names = socket_names(fabric)?;
        if names.is_empty() {
            return Ok(None);
        }
        let file = || Ok(File::from(memfd_create(c"bnxt-re-cm-exit", MFdFlags::MFD_CLOEXEC)?));
        let (file, mut reader) = (CloseOnFork::open(file)?, None);
        let pipe = CloseOnFork::open(|| {
            let (read_end, write_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
            reader = Some(read_end);
            Ok(write_end)
        })?;
        nix::unistd::write(&*pipe, &[0])?;
        let passed = [reader.as_ref().expect("it has been opened").as_raw_fd(), file.as_raw_fd()];
        for socket in names.iter().flat_map(|name| Listener::call(fabric, name)) {
            let (byte, rights) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&passed)]);
            _ = sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None);
        }
        Ok(Some(Self { file, _pipe: pipe }))
    }
}

/// A process's records.
pub struct ExitRecords {
    fabric: Fabric,
    /// `None` until the process has looked for disconnectors.
    registration: Option<Option<Registration>>,
    slots: HashMap<CommId, u64>,
    free_slots: Vec<u64>,
}

impl ExitRecords {
    pub fn new(fabric: Fabric) -> Self {
        Self { fabric, registration: None, slots: HashMap::new(), free_slots: Vec::new() }
    }

    /// Replaces or erases a connection's record. If that fails, the peer is just not told.
    pub fn set(&mut self, id: CommId, record: Option<ExitRecord>) {
        if self.registration.is_none() && record.is_some() {
            self.registration = uncancelled(|| Registration::open(&self.fabric)).ok();
        }
        let Some(Some(Registration { file, .. })) = &self.registration else { return };
        let unused = self.slots.len() as u64;
        let slot = match record {
            Some(_) => {
                *self.slots.entry(id).or_insert_with(|| self.free_slots.pop().unwrap_or(unused))
            }
            None => {
                let Some(slot) = self.slots.remove(&id) else { return };
                self.free_slots.push(slot);
                slot
            }
        };
        let (mut bytes, at) = ([0; SLOT_BYTES], slot * SLOT_BYTES as u64);
        postcard::to_slice(&record, &mut bytes).expect("every record fits");
        if check_file_size(at + SLOT_BYTES as u64).is_ok() {
            _ = uncancelled(|| file.write_all_at(&bytes, at));
        }
    }
}
