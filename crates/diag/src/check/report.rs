//! Collecting findings and publishing them: in a file for the launcher, or else on standard error.

use super::{Finding, Mistake, Severity, stack};
use bnxt_re_backend::Identity;
use bnxt_re_emulator::hooks::Object;
use bnxt_re_emulator::outputs::{Outputs, files_in};
use bnxt_re_os::{CallStack, uncancelled};
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const FOLDER: &str = "check";
/// The most findings of one mistake and severity. Further objects are counted in the last finding.
const OBJECTS_PER_MISTAKE: usize = 8;

/// The findings of one NIC's checker.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// The NIC and its process.
    pub identity: Identity,
    /// The findings, in order of first occurrence.
    pub findings: Vec<Finding>,
}

/// Occurrences with the same key are merged into one finding.
pub type FindingKey = (Severity, Mistake, Object);

pub struct Findings {
    report: Report,
    /// The key of each finding in the report.
    keys: Vec<FindingKey>,
    /// The report's file. There is none without a launcher.
    file: Option<PathBuf>,
}

impl Findings {
    pub fn new(identity: Identity, outputs: &Outputs) -> Self {
        // The PID is not unique: a process may open a device many times, and PIDs are reused.
        let name = format!("{}-{:x}", identity.process, fastrand::u64(..));
        let file = outputs.reports.as_ref().map(|reports| reports.join(FOLDER).join(name));
        Self { report: Report { identity, findings: Vec::new() }, keys: Vec::new(), file }
    }

    pub fn all(&self) -> &[Finding] {
        &self.report.findings
    }

    pub fn error(&mut self, mistake: Mistake, object: Object, message: impl FnOnce() -> String) {
        self.add((Severity::Error, mistake, object), |finding| finding.message = message());
    }

    pub fn warning(&mut self, mistake: Mistake, object: Object, message: impl FnOnce() -> String) {
        self.add((Severity::Warning, mistake, object), |finding| finding.message = message());
    }

    /// Adds a finding with the calling thread's backtrace.
    pub fn add_with_backtrace(&mut self, key: FindingKey, message: impl FnOnce() -> String) {
        self.add(key, |finding| {
            finding.message = message();
            finding.stack = stack::symbolize(&CallStack::capture(), stack::MAX_FRAMES);
        });
    }

    /// Counts an occurrence. For the first one only, `describe` fills in the message and stacks.
    #[cold]
    pub fn add(&mut self, key: FindingKey, describe: impl FnOnce(&mut Finding)) {
        let (severity, mistake, _) = key;
        let similar = (self.report.findings.iter_mut().zip(&self.keys))
            .filter(|(finding, _)| (finding.severity, finding.mistake) == (severity, mistake));
        let existing =
            similar.zip(1..).find(|&((_, &other), nth)| other == key || nth == OBJECTS_PER_MISTAKE);
        if let Some(((finding, _), _)) = existing {
            finding.count += 1;
            // If the process is killed, the saved count is still at least half the true count.
            if finding.count.is_power_of_two() {
                self.save();
            }
            return;
        }
        let (message, stack, release_stack) = Default::default();
        let mut finding = Finding { severity, mistake, message, stack, release_stack, count: 1 };
        describe(&mut finding);
        let text = format!("bnxt-re: {}: {finding}\n", self.report.identity);
        self.report.findings.push(finding);
        self.keys.push(key);
        if !self.save() {
            let _ = uncancelled(|| io::stderr().write_all(text.as_bytes()));
        }
    }

    /// Replaces the report's file atomically. Returns whether a file was written.
    pub fn save(&self) -> bool {
        let Some(file) = self.file.as_ref().filter(|_| !self.keys.is_empty()) else { return false };
        let write = || {
            let draft = file.with_extension("draft");
            // Not `create_dir_all`, which would recreate the folder of a launcher that has exited.
            let folders = [2, 1].into_iter().filter_map(|up| file.ancestors().nth(up));
            folders.for_each(|folder| _ = std::fs::create_dir(folder));
            let bytes = postcard::to_extend(&self.report, Vec::new()).map_err(io::Error::other)?;
            std::fs::write(&draft, bytes)?;
            std::fs::rename(draft, file)
        };
        uncancelled(write).is_ok()
    }
}

/// Reads the reports that running or exited processes have left in a launcher's folder.
pub fn read_reports(reports: &Path) -> io::Result<Vec<Report>> {
    let mut found: Vec<Report> = Vec::new();
    for path in files_in(&reports.join(FOLDER))?.iter().filter(|path| path.extension().is_none()) {
        found.push(postcard::from_bytes(&std::fs::read(path)?).map_err(io::Error::other)?);
    }
    found.sort_by_key(|Report { identity, .. }| (identity.rank, identity.process, identity.device));
    Ok(found)
}
