//! `bnxt-re fault`: sends fault rules to the open devices of a fabric.

use crate::arguments;
use anyhow::{Result, ensure};
use bnxt_re::Faults;
use bnxt_re_diag::{AdminClient, AdminOutcome, AdminRequest, AdminResponse};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Options {
    /// One rule, such as: port=down for=2s pid=311
    #[arg(value_name = "KEY=VALUE", required_unless_present_any = ["faults", "clear"])]
    rule: Vec<String>,
    /// Inject the faults that this TOML file describes
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Forget every rule, and end the conditions that they have caused
    #[arg(long, conflicts_with_all = ["rule", "faults"])]
    clear: bool,
    /// The fabric, by name or by path, if it is not the user's default one
    #[arg(long, value_name = "NAME")]
    fabric: Option<String>,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let fabric = arguments::existing_fabric(options.fabric.as_deref())?;
    let rule: Faults = options.rule.join(" ").parse()?;
    let faults = arguments::fault_rules(options.faults.as_deref(), &[rule])?;
    ensure!(options.clear || !faults.is_empty(), "there is no rule to inject");
    let (request, done) = match options.clear {
        true => (AdminRequest::ClearFaults, "has forgotten its rules"),
        false => (AdminRequest::Inject(faults.to_string()), "has the rules"),
    };
    let replies = AdminClient::default().broadcast(&fabric, &request, TIMEOUT)?;
    ensure!(!replies.is_empty(), "no device is open on the fabric in {}", fabric.path().display());
    let mut failures = 0;
    for AdminOutcome { process, response, declined, .. } in replies {
        let process = process.map_or("a process".into(), |id| format!("process {id}"));
        match response {
            Some((device, AdminResponse::Failed(reason))) => {
                failures += 1;
                writeln!(out, "{device} refuses: {reason}")?;
            }
            Some((device, _)) => writeln!(out, "{device} {done}")?,
            None if let Some(reason) = declined => {
                failures += 1;
                writeln!(out, "{process} refuses: {reason}")?;
            }
            None => {
                writeln!(
                    out,
                    "{process} does not answer; if it is stopped, it acts when it goes on"
                )?;
            }
        }
    }
    ensure!(failures == 0, "{failures} device(s) refused");
    Ok(())
}
