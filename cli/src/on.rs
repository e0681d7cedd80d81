//! `bnxt-re on`: runs a program on a host of a cluster.
//!
//! The command becomes the program, so its input, signals and exit status need no relaying.

use crate::arguments;
use crate::cluster::Cluster;
use crate::run::exec;
use anyhow::{Context, Result, ensure};
use bnxt_re_backend::CLUSTER_VARIABLE;
use std::ffi::{OsStr, OsString};
use std::process::{Command, ExitStatus};

#[derive(clap::Args)]
#[command(
    override_usage = "bnxt-re on HOST -- PROGRAM [ARGUMENT]...\n       bnxt-re on HOST [WORD]..."
)]
pub struct Options {
    /// The cluster's folder, as `bnxt-re top --list` shows it
    #[arg(long, value_name = "PATH", env = CLUSTER_VARIABLE)]
    cluster: Option<String>,
    /// A host's name or address, then `--` and a program. Without `--`, the words are a line for the
    /// shell, as with ssh
    #[arg(required = true, trailing_var_arg = true, value_name = "HOST")]
    words: Vec<OsString>,
}

fn command(words: &[OsString]) -> Result<Command> {
    let (program, arguments) = match words {
        [] => (std::env::var_os("SHELL").unwrap_or("sh".into()), Vec::new()),
        [dashes, rest @ ..] if dashes == "--" => {
            let (program, arguments) = rest.split_first().context("no program follows `--`")?;
            (program.clone(), arguments.into())
        }
        _ => ("/bin/sh".into(), vec!["-c".into(), words.join(OsStr::new(" "))]),
    };
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Returns only if the program cannot be run.
pub fn run(options: &Options) -> Result<ExitStatus> {
    let folder = options.cluster.as_deref().filter(|folder| !folder.is_empty()).context(
        "this is not a cluster; start one with `bnxt-re run --hosts N`, or name one with --cluster",
    )?;
    let ended = || format!("there is no cluster at {folder}; try `bnxt-re top --list`");
    ensure!(folder.contains('/'), ended());
    let cluster = arguments::existing_fabric(Some(folder)).ok().as_ref().and_then(Cluster::of);
    let (host, mut program) = (options.words[0].to_string_lossy(), command(&options.words[1..])?);
    let entry = cluster.with_context(ended)?.entry(&host)?;
    entry
        .move_here(&mut program)
        .with_context(|| format!("cannot join the namespaces of {host}"))?;
    Ok(exec(program))
}
