//! A FIFO that a launcher holds open for writing. However the launcher ends, its readers see a
//! hang-up, so they need not poll.

use bnxt_re_os::CloseOnFork;
use nix::libc::O_NONBLOCK;
use nix::sys::stat::Mode;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub struct RunFifo(CloseOnFork<File>);

impl RunFifo {
    fn open(path: &Path, writes: bool) -> io::Result<Self> {
        let open = || File::options().read(true).write(writes).custom_flags(O_NONBLOCK).open(path);
        CloseOnFork::open(open).map(Self)
    }

    /// The launcher's end.
    pub fn create(path: &Path) -> io::Result<Self> {
        nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        Self::open(path, true).inspect_err(|_| _ = std::fs::remove_file(path))
    }

    /// A reader's end, or `None` if the run has ended.
    pub fn follow(path: &Path) -> io::Result<Option<Self>> {
        match Self::open(path, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => Ok(Some(opened?).filter(|fifo| !fifo.has_hung_up())),
        }
    }

    pub fn has_hung_up(&self) -> bool {
        matches!((&*self.0).read(&mut [0]), Ok(0))
    }

    /// Whether the run is known to have ended.
    pub fn has_ended(path: &Path) -> bool {
        matches!(Self::follow(path), Ok(None))
    }
}

impl AsFd for RunFifo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
