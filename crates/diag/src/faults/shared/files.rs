//! Small records in a fabric's folder, each in a file named by a prefix and an id.

use bnxt_re_emulator::fabric::Fabric;
use bnxt_re_os::check_file_size;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

/// One kind of record.
pub struct Records {
    /// The subfolder that holds them, if any. The first record creates it.
    pub folder: Option<&'static str>,
    pub prefix: &'static str,
    /// The zero bytes before the record, which processes may map and change.
    pub header: usize,
}

impl Records {
    fn folder(&self, fabric: &Fabric) -> PathBuf {
        self.folder.map_or_else(|| fabric.path().into(), |name| fabric.path().join(name))
    }

    pub fn path(&self, fabric: &Fabric, id: u64) -> PathBuf {
        self.folder(fabric).join(format!("{}{id:016x}", self.prefix))
    }

    pub fn ids(&self, fabric: &Fabric) -> io::Result<Vec<u64>> {
        let id = |entry: fs::DirEntry| {
            u64::from_str_radix(entry.file_name().to_str()?.strip_prefix(self.prefix)?, 16).ok()
        };
        match fs::read_dir(self.folder(fabric)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => Ok(entries?.flatten().filter_map(id).collect()),
        }
    }

    /// `None` if the file is not one that this version wrote.
    pub fn read<T: DeserializeOwned>(&self, fabric: &Fabric, id: u64) -> io::Result<Option<T>> {
        let bytes = fs::read(self.path(fabric, id))?;
        Ok(bytes.get(self.header..).and_then(|record| postcard::from_bytes(record).ok()))
    }

    /// Starts again if a file disappears meanwhile, since one record can cancel another.
    pub fn read_all<T: DeserializeOwned>(&self, fabric: &Fabric) -> io::Result<Vec<T>> {
        let mut ids = self.ids(fabric)?;
        loop {
            let records = ids.iter().filter_map(|&id| self.read(fabric, id).transpose());
            match records.collect::<io::Result<_>>() {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    if std::mem::replace(&mut ids, self.ids(fabric)?) == ids {
                        return Err(error);
                    }
                }
                all => return all,
            }
        }
    }

    pub fn write(&self, fabric: &Fabric, id: u64, record: &impl Serialize) -> io::Result<()> {
        let bytes = postcard::to_extend(record, vec![0; self.header]).map_err(io::Error::other)?;
        check_file_size(bytes.len() as u64)?;
        let folder = self.folder(fabric);
        fs::create_dir(&folder)
            .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&bytes)?;
        Ok(draft.persist(self.path(fabric, id)).map(drop)?)
    }

    pub fn remove(&self, fabric: &Fabric, id: u64) -> io::Result<()> {
        match fs::remove_file(self.path(fabric, id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}
