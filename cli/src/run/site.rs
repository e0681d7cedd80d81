//! Where a run's programs start: on one fabric of this machine, or on the hosts of a cluster.

use super::disconnect::DisconnectorProcess;
use super::fault_options::{self, Rules};
use super::machine::{Machine, Variables};
use crate::cluster::{Plan, Running, Topology, host_name};
use anyhow::{Result, bail};
use bnxt_re::{Fabric, Faults};
use bnxt_re_backend::{CLUSTER_VARIABLE, this_host};
use bnxt_re_diag::{Diagnostics, HostFabric, Run};
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::outputs::env_path;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

/// What a run needs of its site.
pub struct Needs<'a> {
    pub fabric: &'a Fabric,
    pub devices: u8,
    pub ranks: Option<u16>,
    pub faults: &'a Faults,
    pub pcap: Option<&'a Path>,
    /// The variables of every program.
    pub variables: Variables,
}

/// Dropping a cluster's site ends every process on it.
pub enum Site {
    Fabric { variables: Variables, _disconnector: Option<DisconnectorProcess> },
    Cluster { running: Running, hosts: usize },
}

/// Whether the launcher starts this rank itself.
fn is_started(rank: u32, ranks: Option<u16>) -> bool {
    rank < ranks.unwrap_or(0).into()
}

/// Sets the rules of a run that makes no cluster, but may be nested in one.
fn begin_on_fabric(needs: &Needs<'_>) -> Result<Run> {
    let &Needs { fabric, devices, ranks, faults, .. } = needs;
    let hosts = env_path(CLUSTER_VARIABLE).map(|folder| HostFabric::all_in(&folder));
    let hosts = hosts.transpose()?.unwrap_or_default();
    // A run that is nested in a cluster inherits rules that name its hosts.
    faults.check_hosts(Some(hosts.len()))?;
    if hosts.iter().any(|host| host.fabric.path() == fabric.path()) {
        let new = faults.not_inherited(fabric);
        if let Some(rule) = new.split_cluster_rules().0.first() {
            bail!(
                "`{}` acts on the cluster's links or hosts, which a nested run cannot do; give it \
                 to `bnxt-re fault`, or to the run that has --hosts",
                rule.text
            );
        }
        if hosts.len() > 1 {
            new.check_sides(|rank| this_host().filter(|_| is_started(rank, ranks)))?;
        }
        return fault_options::begin(&hosts, devices, faults);
    }
    faults.check_for_nic(this_host())?;
    let own = HostFabric { host: this_host(), fabric: fabric.clone() };
    let mut run = fault_options::begin(&[own], devices, faults)?;
    // `bnxt-re on` takes a process back to a host's fabric. One that does not use it must run even
    // if this fails.
    hosts.iter().for_each(|host| _ = run.register(&host.fabric, faults));
    Ok(run)
}

impl Site {
    pub fn on_fabric(needs: Needs<'_>, machine: &Machine) -> Result<(Self, Rules)> {
        let Needs { fabric, faults, pcap, .. } = needs;
        let placement = machine.placement(fabric)?;
        let _disconnector = (!machine.addresses()?.all().is_empty())
            .then(|| DisconnectorProcess::start(fabric, pcap))
            .transpose()?;
        let run = begin_on_fabric(&needs)?;
        let mut variables = [needs.variables, placement].concat();
        variables.push((Run::VARIABLE, run.id().into()));
        if !faults.is_empty() {
            variables.push((Diagnostics::FAULTS, faults.to_string().into()));
        }
        let rules = Rules { nics: faults.clone(), links: Vec::new(), run, began: Instant::now() };
        Ok((Self::Fabric { variables, _disconnector }, rules))
    }

    /// Starts a cluster. `scratch` is the run's folder, and `counters` that of its counters.
    pub fn in_cluster(
        needs: Needs<'_>,
        hosts: usize,
        scratch: &Path,
        counters: &Path,
    ) -> Result<(Self, Rules)> {
        let Needs { fabric, devices, ranks, faults, pcap, mut variables } = needs;
        faults.check_hosts(Some(hosts))?;
        if hosts > 1 {
            faults.check_sides(|rank| is_started(rank, ranks).then_some(rank as usize % hosts))?;
        }
        let (links, faults) = faults.split_cluster_rules();
        let fabrics = (0..hosts).map(|host| {
            let fabric = Fabric::at(fabric.path().join(host_name(host)))?;
            Ok(HostFabric { host: Some(host), fabric })
        });
        let run = fault_options::begin(&fabrics.collect::<Result<Vec<_>>>()?, devices, &faults)?;
        variables.push((Run::VARIABLE, run.id().into()));
        variables.push((Diagnostics::FAULTS, faults.to_string().into()));
        variables.extend(pcap.map(|path| (Outputs::CLUSTER_PCAP, path.into())));
        let running = Running::start(&Plan {
            topology: Topology { hosts, devices },
            folder: fabric.clone(),
            scratch: scratch.into(),
            counters: counters.into(),
            pcap: pcap.map(Into::into),
            variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        })?;
        let began = Instant::now();
        running.cluster.inject(&links)?;
        Ok((Self::Cluster { running, hosts }, Rules { nics: faults, links, run, began }))
    }

    /// Makes `program` start here. In a cluster, the ranks take the hosts in turn.
    pub fn place(&self, program: &mut Command, rank: usize) -> Result<()> {
        match self {
            Self::Fabric { variables, .. } => _ = program.envs(variables.iter().cloned()),
            Self::Cluster { running, hosts } => {
                running.cluster.entry(&host_name(rank % hosts))?.apply(program);
            }
        }
        Ok(())
    }

    /// As dropping it, but fails if a cluster has not lasted until now.
    pub fn end(self) -> Result<()> {
        match self {
            Self::Fabric { .. } => Ok(()),
            Self::Cluster { running, .. } => running.end(),
        }
    }
}
