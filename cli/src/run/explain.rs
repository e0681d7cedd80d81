//! Saying why a program failed.

use anyhow::Context;
use bnxt_re_emulator::{Explanation, Outputs, Summary};
use clap::Args;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

/// How many explanations are printed at the end.
const MOST: usize = 16;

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
            program.env(Outputs::EXPLAIN, "1");
        }
    }

    /// Prints why a run went wrong, with the cause first, unless that has been printed.
    pub fn report(&self, reports: &Path) {
        if self.explain || Outputs::from_env().explain {
            return;
        }
        let Summary { failures, incidental, left_out } =
            match Summary::read(reports, MOST).context("cannot read the explanations") {
                Ok(summary) => summary,
                Err(error) => return crate::complain(&error),
            };
        let line = |explanation: &Explanation| format!("bnxt-re: {explanation}\n");
        let mut text: String = failures.iter().map(line).collect();
        if !incidental.is_empty() {
            text += match failures.is_empty() {
                true => "bnxt-re: the device saw only these, which are often harmless:\n",
                false => "bnxt-re: these are often harmless, or follow from the above:\n",
            };
            text.extend(incidental.iter().map(line));
        }
        if left_out > 0 {
            let others = crate::text::count(left_out, "other explanation");
            text += &format!("bnxt-re: --explain shows {others}\n");
        }
        // The program's status matters more than a closed standard error.
        _ = io::stderr().write_all(text.as_bytes());
    }
}
