//! Saying why a program failed.

use anyhow::Context;
use bnxt_re::internals::device::{Aids, read_explanations};
use clap::Args;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

/// How many explanations are printed at the end.
const LAST: usize = 16;

#[derive(Args)]
pub struct Explain {
    /// Say why each call or request fails as it happens, and not only if the program fails
    #[arg(long)]
    explain: bool,
}

impl Explain {
    /// Passes the choice on to a program.
    pub fn apply(&self, program: &mut Command) {
        if self.explain {
            program.env(Aids::EXPLAIN, "1");
        }
    }

    /// Prints the last explanations of a run that went wrong, unless they have been printed.
    pub fn report(&self, reports: &Path) {
        if self.explain || Aids::from_env().is_ok_and(|aids| aids.explain) {
            return;
        }
        let (last, others) =
            match read_explanations(reports, LAST).context("cannot read the explanations") {
                Ok(read) => read,
                Err(error) => return crate::complain(&error),
            };
        let mut text = String::new();
        if others > 0 {
            text += &format!(
                "bnxt-re: {others} other explanations are left out; --explain shows them\n"
            );
        }
        text.extend(last.iter().map(|explanation| format!("bnxt-re: {explanation}\n")));
        // The program's status matters more than a closed standard error.
        _ = io::stderr().write_all(text.as_bytes());
    }
}
