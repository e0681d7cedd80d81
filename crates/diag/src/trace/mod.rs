//! Traces. Devices append binary records to a shared file, which is decoded at the end.

mod arrows;
mod json;
mod perfetto;
mod record;
mod recorder;
mod roster;
mod spool;
mod timeline;

pub(crate) use recorder::Recorder;

use bnxt_re_backend::{Error, OsContext, Result};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::NamedTempFile;

/// Devices claim room ahead of their needs, so a small recording would fill before its trace.
const SMALLEST_RECORDING: u64 = 16 << 20;

/// How much a [`Trace`] holds.
#[derive(Clone, Debug)]
pub struct TraceOptions {
    /// The most bytes in the file. Later events are left out. The default is 128 MiB.
    pub limit: u64,
    /// Whether to keep inline data, and the first 256 bytes of each message.
    pub payloads: bool,
    /// Where the records wait until the end. The default is the temporary folder.
    pub folder: PathBuf,
}

impl Default for TraceOptions {
    fn default() -> Self {
        Self { limit: 128 << 20, payloads: false, folder: std::env::temp_dir() }
    }
}

/// A record of every WQE, doorbell and CQE of the devices that are opened with it.
///
/// The file is written by [`Self::finish`], or on drop, so a test that panics leaves one too.
/// It is in Perfetto's format, or in JSON if its name ends with `.json`.
///
/// ```
/// use bnxt_re::{Device, Fabric, Request, Trace};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("hello.pftrace");
/// let trace = Trace::create(path)?;
/// let pd = Device::builder().fabric(&Fabric::private()?).trace(&trace).open()?.alloc_pd()?;
/// let (mut a, mut b) = pd.connected_pair()?;
/// b.post_recv(1, pd.buffer(64)?)?;
/// a.post_send(Request::send(b"hello"))?;
/// assert!(trace.finish()?.events >= 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Trace {
    path: PathBuf,
    /// Until it has been written.
    file: Option<File>,
    spool: NamedTempFile,
    limit: u64,
    /// A `fork` child leaves the trace to its parent.
    process: u32,
}

/// What a [`Trace`] came to.
#[derive(Debug)]
#[non_exhaustive]
pub struct TraceSummary {
    /// The events in the file.
    pub events: u64,
    /// The size of the file.
    pub bytes: u64,
    /// If later events are missing, how long after its creation the trace ends.
    pub cut_after: Option<Duration>,
    /// What stopped the recording, if it was not the limit.
    pub error: Option<io::Error>,
}

impl Trace {
    /// The variable that has a process's devices join a trace. Its value is [`Self::recording`].
    pub const VARIABLE: &str = crate::Diagnostics::TRACE;
    /// The smallest limit.
    pub const MIN_LIMIT: u64 = 4096;

    /// Begins a trace with the default options.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Self::create_with(path, &TraceOptions::default())
    }

    /// Begins a trace. It creates the file now, so that a bad path fails before any work.
    pub fn create_with(path: impl AsRef<Path>, options: &TraceOptions) -> Result<Self> {
        let (path, &TraceOptions { limit, payloads, ref folder }) = (path.as_ref(), options);
        if limit < Self::MIN_LIMIT {
            let least = Self::MIN_LIMIT;
            return Err(Error::Invalid(format!(
                "a trace's limit must be at least {least} bytes, not {limit}"
            )));
        }
        let begin = || {
            let spool = NamedTempFile::with_prefix_in("bnxt-re-trace-", folder)?;
            // A record is less than half the size of its event.
            let bytes = SMALLEST_RECORDING.max(limit / 2);
            spool::format(spool.as_file(), bytes, payloads).map(|()| spool)
        };
        let spool = begin().in_order_to(format_args!("keep records in {}", folder.display()))?;
        let file = File::create(path).in_order_to(format_args!("write {}", path.display()))?;
        Ok(Self { path: path.into(), file: Some(file), spool, limit, process: std::process::id() })
    }

    /// The file in which devices leave their records.
    pub fn recording(&self) -> &Path {
        self.spool.path()
    }

    /// Writes what has been recorded so far. Devices that are still open go on untraced.
    pub fn finish(mut self) -> Result<TraceSummary> {
        self.write().in_order_to(format_args!("write {}", self.path.display()))
    }

    fn write(&mut self) -> io::Result<TraceSummary> {
        let file = self.file.take().filter(|_| self.process == std::process::id());
        let mut file = BufWriter::with_capacity(1 << 16, file.ok_or(Error::Inherited)?);
        let recording = spool::Recording::read(self.spool.as_file())?;
        let (lost, errno) = recording.stopped().unzip();
        let format: &mut dyn timeline::Format =
            match self.path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
                true => &mut json::Json::default(),
                false => &mut perfetto::Perfetto,
            };
        let written = timeline::write(&recording.entries(), lost, format, self.limit, &mut file)?;
        Ok(TraceSummary {
            events: written.events,
            bytes: written.bytes,
            cut_after: written.cut.map(Duration::from_nanos),
            error: errno
                .flatten()
                .filter(|_| written.cut == lost)
                .map(io::Error::from_raw_os_error),
        })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.spool.disable_cleanup(self.process != std::process::id());
        let _ = self.write();
    }
}

impl fmt::Display for TraceSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} events in {} bytes", self.events, self.bytes)?;
        match (self.cut_after, &self.error) {
            (None, _) => Ok(()),
            (Some(time), None) => write!(f, ", cut short at its size limit after {time:.3?}"),
            (Some(time), Some(error)) => write!(f, ", cut short after {time:.3?}: {error}"),
        }
    }
}
