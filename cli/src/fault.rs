//! `bnxt-re fault`: changes the fault rules of a fabric, or of every host of a cluster.

use crate::arguments;
use crate::cluster::Cluster;
use anyhow::{Result, ensure};
use bnxt_re::Faults;
use bnxt_re_diag::{AdminClient, AdminOutcome, AdminResponse, HostFabric, LiveFaults};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Options {
    /// One rule, such as: port=down for=2s device=bnxt_re1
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

/// The fabric or the cluster that is named, or else this process's.
fn target(fabric: Option<&str>) -> Result<(LiveFaults, Option<Cluster>)> {
    let found = arguments::existing_fabric(fabric)?;
    let cluster = Cluster::of(&found);
    let hosts = match &cluster {
        Some(cluster) => cluster.hosts()?,
        None => vec![HostFabric { host: None, fabric: found }],
    };
    // `bnxt-re env` sets this too, and has no launcher to tell the fabric.
    let devices = std::env::var("BNXT_RE_DEVICES").ok().filter(|_| fabric.is_none());
    let devices = devices.and_then(|count| count.trim().parse().ok()).unwrap_or(0);
    Ok((LiveFaults { hosts, devices, timeout: TIMEOUT }, cluster))
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let (target, cluster) = target(options.fabric.as_deref())?;
    if options.clear {
        cluster.as_ref().map(Cluster::clear).transpose()?;
        return report(target.clear()?, "has forgotten its rules", out);
    }
    let rule: Faults = options.rule.join(" ").parse()?;
    let mut faults = arguments::fault_rules(options.faults.as_deref(), &[rule])?;
    ensure!(!faults.is_empty(), "there is no rule to inject");
    let mut admin = AdminClient::default();
    target.check(&faults, &mut admin)?;
    if faults.has_random_rule() {
        arguments::announce_seed(&mut faults);
    }
    let (link_rules, faults) = match cluster {
        Some(_) => faults.split_cluster_rules(),
        None => (Vec::new(), faults),
    };
    let outcomes = target.inject(&faults, &mut admin)?;
    // These come last, since one may cut the power of this process's own host.
    if let Some(cluster) = &cluster {
        cluster.inject(&link_rules)?;
    } else if target.would_stand(&faults) {
        writeln!(out, "This is not in a run, so it lasts until `bnxt-re fault --clear`.")?;
    }
    report(outcomes, "has the rules", out)
}

fn report(
    outcomes: Vec<(Option<usize>, AdminOutcome)>,
    done: &str,
    out: &mut impl Write,
) -> Result<()> {
    let failures = outcomes.iter().filter(|(_, outcome)| outcome.has_failed()).count();
    for (host, AdminOutcome { process, response, declined, .. }) in outcomes {
        let process = process.map_or("a process".into(), |id| format!("process {id}"));
        let line = match (response, declined) {
            (Some((device, AdminResponse::Failed(reason))), _) => {
                format!("{device} refuses: {reason}")
            }
            (Some((device, _)), _) => format!("{device} {done}"),
            (None, Some(reason)) => format!("{process} refuses: {reason}"),
            (None, None) => {
                format!("{process} does not answer; if it is stopped, it acts when it goes on")
            }
        };
        writeln!(out, "{}{line}", host.map(|host| format!("host{host}: ")).unwrap_or_default())?;
    }
    ensure!(failures == 0, "{failures} device(s) refused");
    Ok(())
}
