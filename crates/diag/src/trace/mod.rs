//! The tracer behind `--trace`.
//!
//! Each device's [`Recorder`] appends binary records to a shared file, the recording. At the end,
//! [`Trace`] decodes the records into events and writes them in Perfetto's format or as JSON.

mod flows;
mod json;
mod perfetto;
mod qp_table;
mod record;
mod recorder;
mod recording;
mod timeline;

pub(crate) use recorder::Recorder;

use bnxt_re_backend::{Error, OsContext, Result};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::NamedTempFile;

/// Devices reserve chunks in advance, so a smaller recording could fill before the trace does.
const MIN_RECORDING_BYTES: u64 = 16 << 20;

/// The settings of a [`Trace`].
#[derive(Clone, Debug)]
pub struct TraceOptions {
    /// The file's size limit in bytes. Later events are dropped. The default is 128 MiB.
    pub limit: u64,
    /// Whether to keep inline data, and the first 256 bytes of each message.
    pub payloads: bool,
    /// The folder for the recording. The default is the temporary folder.
    pub folder: PathBuf,
}

impl Default for TraceOptions {
    fn default() -> Self {
        Self { limit: 128 << 20, payloads: false, folder: std::env::temp_dir() }
    }
}

/// A trace of every WQE, doorbell and CQE of the devices that are opened with it.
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
    /// `None` once the trace has been written.
    file: Option<File>,
    recording: NamedTempFile,
    limit: u64,
    /// The creator's PID. A `fork` child neither writes the trace nor deletes the recording.
    pid: u32,
}

/// The result of writing a [`Trace`].
#[derive(Debug)]
#[non_exhaustive]
pub struct TraceSummary {
    /// The number of events in the file.
    pub events: u64,
    /// The size of the file.
    pub bytes: u64,
    /// If later events are missing, the time from the trace's creation to the cut.
    pub cut_after: Option<Duration>,
    /// The error that stopped the recording, if the size limit did not.
    pub error: Option<io::Error>,
}

impl Trace {
    /// Set this environment variable to [`Self::recording`] to trace a child process's devices.
    pub const VARIABLE: &str = crate::Diagnostics::TRACE;
    /// The smallest allowed [`TraceOptions::limit`].
    pub const MIN_LIMIT: u64 = 4096;

    /// Begins a trace with the default options.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Self::create_with(path, &TraceOptions::default())
    }

    /// Begins a trace. The file is created now, so that a bad path fails before any work.
    pub fn create_with(path: impl AsRef<Path>, options: &TraceOptions) -> Result<Self> {
        let (path, &TraceOptions { limit, payloads, ref folder }) = (path.as_ref(), options);
        if limit < Self::MIN_LIMIT {
            let minimum = Self::MIN_LIMIT;
            let reason = format!("a trace's limit must be at least {minimum} bytes, not {limit}");
            return Err(Error::Invalid(reason));
        }
        let create = || {
            let file = NamedTempFile::with_prefix_in("bnxt-re-trace-", folder)?;
            // A record is less than half the size of its event.
            let bytes = MIN_RECORDING_BYTES.max(limit / 2);
            recording::create(file.as_file(), bytes, payloads).map(|()| file)
        };
        let recording =
            create().in_order_to(format_args!("keep records in {}", folder.display()))?;
        let file = File::create(path).in_order_to(format_args!("write {}", path.display()))?;
        Ok(Self { path: path.into(), file: Some(file), recording, limit, pid: std::process::id() })
    }

    /// The temporary file to which devices append their records.
    pub fn recording(&self) -> &Path {
        self.recording.path()
    }

    /// Writes what has been recorded so far. Devices that are still open continue untraced.
    pub fn finish(mut self) -> Result<TraceSummary> {
        self.write().in_order_to(format_args!("write {}", self.path.display()))
    }

    fn write(&mut self) -> io::Result<TraceSummary> {
        let file = self.file.take().filter(|_| self.pid == std::process::id());
        let mut file = BufWriter::with_capacity(1 << 16, file.ok_or(Error::Inherited)?);
        let recording = recording::Recording::read(self.recording.as_file())?;
        match self.path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
            true => timeline::write(&recording, json::Json::default(), self.limit, &mut file),
            false => timeline::write(&recording, perfetto::Perfetto, self.limit, &mut file),
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.recording.disable_cleanup(self.pid != std::process::id());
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
