//! Where findings go: to a file for the launcher, or else to standard error.

use crate::check::findings::Finding;
use bnxt_re_backend::Identity;
use bnxt_re_emulator::outputs::files_in;
use bnxt_re_os::uncancelled;
use serde::{Deserialize, Serialize};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const FOLDER: &str = "check";

/// All that one NIC's checker has found.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// Whose NIC it is.
    pub identity: Identity,
    /// In the order in which they were first seen.
    pub findings: Vec<Finding>,
}

pub struct Outlet {
    identity: Identity,
    file: Option<PathBuf>,
}

impl Outlet {
    pub fn new(identity: Identity, reports: Option<&Path>) -> Self {
        // A process may open a device many times, and its number may be used again.
        let name = format!("{}-{:x}", identity.process, fastrand::u64(..));
        Self { identity, file: reports.map(|reports| reports.join(FOLDER).join(name)) }
    }

    /// Makes known the last of these, which is new.
    pub fn announce(&self, findings: &[Finding]) {
        if let (false, Some(new)) = (self.save(findings), findings.last()) {
            let text = format!("bnxt-re: {}: {new}\n", self.identity);
            let _ = uncancelled(|| io::stderr().write_all(text.as_bytes()));
        }
    }

    /// Replaces the file whole, and says whether that could be done.
    pub fn save(&self, findings: &[Finding]) -> bool {
        let Some(file) = self.file.as_ref().filter(|_| !findings.is_empty()) else { return false };
        let report = Report { identity: self.identity, findings: findings.to_vec() };
        let write = || {
            let draft = file.with_extension("draft");
            // The launcher's own folder is not made again if the launcher has gone.
            let folders = [2, 1].into_iter().filter_map(|up| file.ancestors().nth(up));
            folders.for_each(|folder| _ = std::fs::create_dir(folder));
            let bytes = postcard::to_extend(&report, Vec::new()).map_err(io::Error::other)?;
            std::fs::write(&draft, bytes)?;
            std::fs::rename(draft, file)
        };
        uncancelled(write).is_ok()
    }
}

/// The reports that checkers, live or gone, have left in a launcher's folder.
pub fn read_reports(reports: &Path) -> io::Result<Vec<Report>> {
    let mut found: Vec<Report> = Vec::new();
    for path in files_in(&reports.join(FOLDER))? {
        if path.extension().is_none() {
            found.push(postcard::from_bytes(&std::fs::read(path)?).map_err(io::Error::other)?);
        }
    }
    found.sort_by_key(|Report { identity, .. }| (identity.rank, identity.process, identity.device));
    Ok(found)
}
