//! Packet capture files.

use bnxt_re_backend::{OsContext, Result};
use bnxt_re_emulator::transport::roce::Capture;
use std::path::{Path, PathBuf};

/// A pcap file of RoCEv2 packets, which Wireshark opens. Any number of devices may [add to
/// it](super::DeviceBuilder::pcap), up to 1 GiB. The file is valid at every moment.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.pcap");
/// let pcap = bnxt_re::Pcap::create(&path)?;
/// let device = bnxt_re::Device::builder().pcap(&pcap).open()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pcap {
    path: PathBuf,
}

impl Pcap {
    /// Makes the file, or empties it. A new one is for its owner alone to read, since it will
    /// hold payloads and remote keys.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref();
        let path = std::path::absolute(given).in_order_to(format_args!("write {given:?}"))?;
        Capture::create(given).map(|()| Self { path })
    }

    /// Its absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }
}
