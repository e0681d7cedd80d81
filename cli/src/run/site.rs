//! Where a run's programs start: on one fabric of this machine, or on the hosts of a cluster.

use super::disconnect::DisconnectorProcess;
use super::fault_options;
use super::machine::{Machine, Variables};
use crate::cluster::{Plan, Running, Topology, host_name};
use anyhow::Result;
use bnxt_re::{Fabric, Faults};
use bnxt_re_backend::this_host;
use bnxt_re_diag::{Diagnostics, HostFabric, Run};
use bnxt_re_emulator::Outputs;
use std::path::Path;
use std::process::Command;

/// What a run needs of its site.
pub struct Needs<'a> {
    pub fabric: &'a Fabric,
    pub devices: u8,
    pub faults: &'a Faults,
    pub pcap: Option<&'a Path>,
    /// The variables of every program.
    pub variables: Variables,
}

/// The fault rules that the NICs carry out, and the run that bounds their life.
pub struct NicRules {
    pub faults: Faults,
    pub run: Run,
}

/// Dropping a cluster's site ends every process on it.
pub enum Site {
    Fabric { variables: Variables, _disconnector: Option<DisconnectorProcess> },
    Cluster { running: Running, hosts: usize },
}

impl Site {
    pub fn on_fabric(needs: Needs<'_>, machine: &Machine) -> Result<(Self, NicRules)> {
        let Needs { fabric, devices, faults, pcap, mut variables } = needs;
        // A run that is nested in a cluster inherits rules that name its hosts.
        faults.check_hosts(HostFabric::of_cluster()?.map(|hosts| hosts.len()))?;
        variables.extend(machine.placement(fabric)?);
        let _disconnector = (!machine.addresses()?.all().is_empty())
            .then(|| DisconnectorProcess::start(fabric, pcap))
            .transpose()?;
        let hosts = [HostFabric { host: this_host(), fabric: fabric.clone() }];
        let run = fault_options::begin(&hosts, devices, faults)?;
        variables.push((Run::VARIABLE, run.id().into()));
        if !faults.is_empty() {
            variables.push((Diagnostics::FAULTS, faults.to_string().into()));
        }
        Ok((Self::Fabric { variables, _disconnector }, NicRules { faults: faults.clone(), run }))
    }

    /// Starts a cluster. `scratch` is the run's folder, and `counters` that of its counters.
    pub fn in_cluster(
        needs: Needs<'_>,
        hosts: usize,
        scratch: &Path,
        counters: &Path,
    ) -> Result<(Self, NicRules)> {
        let Needs { fabric, devices, faults, pcap, mut variables } = needs;
        faults.check_hosts(Some(hosts))?;
        let (link_rules, faults) = faults.split_cluster_rules();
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
        running.cluster.inject(&link_rules)?;
        Ok((Self::Cluster { running, hosts }, NicRules { faults, run }))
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
