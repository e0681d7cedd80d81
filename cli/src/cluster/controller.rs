//! The controller: the process that holds a cluster's namespaces, and keeps its hosts and links in the
//! state that the fault rules ask for.

use super::control::{self, Request, Settings};
use super::faults::{Outage, Schedule};
use super::host::Host;
use super::namespaces::{Namespace, Namespaces};
use super::resolver;
use super::switch::Switch;
use super::topology::{Topology, host_name};
use crate::text::warning;
use anyhow::{Context, Result};
use bnxt_re::Fabric;
use bnxt_re_backend::{CLUSTER_VARIABLE, HOST_VARIABLE};
use bnxt_re_emulator::Outputs;
use bnxt_re_emulator::transport::roce::Addresses;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// A client that has been stopped holds up the others for this long.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// What the launcher asks for.
pub struct Plan {
    pub topology: Topology,
    /// The cluster's folder, in which each host has a fabric of its name.
    pub folder: Fabric,
    /// The run's folder, which holds the cluster's and is removed with it.
    pub scratch: PathBuf,
    /// Each host keeps its counters in a folder under this one.
    pub counters: PathBuf,
    pub pcap: Option<PathBuf>,
    /// The variables of every host's programs.
    pub variables: Vec<(OsString, OsString)>,
}

impl Plan {
    fn fabric(&self, host: usize) -> PathBuf {
        self.folder.path().join(host_name(host))
    }

    /// Where the files that are mounted on hosts are kept.
    fn mounts(&self) -> PathBuf {
        self.scratch.join("mounts")
    }

    fn settings(&self, host: usize) -> Settings {
        let addresses = self.topology.nics_of(host).map(|nic| nic.address().to_string());
        let own: [(_, OsString); _] = [
            (CLUSTER_VARIABLE, self.folder.path().into()),
            (HOST_VARIABLE, host_name(host).into()),
            (Fabric::VARIABLE, self.fabric(host).into()),
            (Addresses::VARIABLE, Vec::from_iter(addresses).join(",").into()),
            (Outputs::COUNTERS, self.counters.join(host_name(host)).into()),
        ];
        let own = own.map(|(name, value)| (name.into(), value)).into();
        Settings { shared: self.variables.clone(), own }
    }
}

pub struct Controller<'a> {
    plan: &'a Plan,
    user: &'a Namespace,
    own: Namespaces,
    listener: UnixListener,
    switch: Switch,
    /// `None` for a host without power.
    hosts: Vec<Option<Host>>,
    schedule: Schedule,
}

impl<'a> Controller<'a> {
    /// Builds the cluster. This process must be in the cluster's `user` namespace.
    pub fn new(plan: &'a Plan, user: &'a Namespace) -> Result<Self> {
        let (topology, own) = (plan.topology, Namespaces::unshare()?);
        std::fs::create_dir(plan.mounts())?;
        resolver::mount_files(topology, &plan.mounts())?;
        let mut controller = Self {
            plan,
            user,
            own,
            listener: control::listen(plan.folder.path())?,
            switch: Switch::new(topology)?,
            hosts: (0..topology.hosts).map(|_| None).collect(),
            schedule: Schedule::new(topology),
        };
        controller.reconcile()?;
        Ok(controller)
    }

    /// Serves requests until the launcher writes to its socket or closes it.
    pub fn serve(&mut self, launcher: &UnixStream) -> Result<()> {
        loop {
            let timeout = self.schedule.next_change().map(|time| (time - Instant::now()).into());
            let monitored = self.hosts.iter().enumerate().filter_map(|(number, host)| {
                host.as_ref()?.link_changes().map(|monitor| (number, monitor))
            });
            let (numbers, monitors): (Vec<_>, Vec<_>) = monitored.unzip();
            let sockets = [launcher.as_fd(), self.listener.as_fd()].into_iter().chain(monitors);
            let mut sockets = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::POLLIN)));
            match ppoll(&mut sockets, timeout, None) {
                Err(nix::Error::EINTR) => continue,
                ready => ready?,
            };
            let ready = Vec::from_iter(sockets.iter().map(|socket| socket.any() == Some(true)));
            let (has_ended, has_client) = (ready[0], ready[1]);
            if has_ended {
                return Ok(());
            }
            let changed = numbers.into_iter().zip(&ready[2..]).filter(|(_, is_ready)| **is_ready);
            changed.for_each(|(number, _)| self.update_port_states(number));
            if let Err(error) = self.catch_up() {
                warning!("cannot carry out a fault rule: {error:#}");
            }
            if has_client {
                // The client may have been killed, perhaps by its own request.
                let _ = self.answer(&self.listener.accept()?.0);
            }
        }
    }

    fn update_port_states(&self, number: usize) {
        if let Some(host) = &self.hosts[number] {
            host.update_port_states(self.plan.topology.nics_of(number));
        }
    }

    fn answer(&mut self, mut client: &UnixStream) -> std::io::Result<()> {
        client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
        client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        let outcome = match control::read_line(client)? {
            Request::Inject(rules) => self.inject(&rules),
            Request::Clear => {
                self.schedule.clear();
                self.reconcile()
            }
            Request::Enter(name) => match self.open(&name) {
                Ok((settings, user, host)) => {
                    let all = [user].into_iter().chain(&host.namespaces.0);
                    let descriptors: Vec<_> = all.map(|namespace| namespace.0.as_fd()).collect();
                    control::reply(client, Ok(settings), &descriptors)?;
                    // The client closes the connection once it has arrived.
                    return client.read(&mut [0]).map(drop);
                }
                Err(error) => Err(error),
            },
        };
        control::reply(client, outcome, &[])
    }

    /// Readies a host for a program.
    fn open(&mut self, name: &str) -> Result<(Settings, &Namespace, &Host)> {
        let number = self.plan.topology.find(name)?;
        let (name, settings) = (host_name(number), self.plan.settings(number));
        let host = self.hosts[number].as_mut().with_context(|| {
            format!("{name} has no power; `bnxt-re fault power=on host={name}` restores it")
        })?;
        let (mounts, fabric) =
            (self.plan.mounts().join(name), Fabric::at(self.plan.fabric(number))?);
        let pcap = self.plan.pcap.as_deref();
        host.prepare(&self.own, &mounts, &fabric, pcap, |it| settings.apply(it))?;
        host.update_port_states(self.plan.topology.nics_of(number));
        Ok((settings, self.user, host))
    }

    fn inject(&mut self, rules: &str) -> Result<()> {
        self.schedule.add(&rules.parse()?, Instant::now())?;
        self.catch_up()
    }

    /// Makes the changes that are due.
    fn catch_up(&mut self) -> Result<()> {
        while self.schedule.step(Instant::now()) {
            self.reconcile()?;
        }
        Ok(())
    }

    /// Brings the hosts and links to the state that the schedule has now.
    fn reconcile(&mut self) -> Result<()> {
        let (mut changed, topology) = (Vec::new(), self.plan.topology);
        for number in 0..topology.hosts {
            self.set_power(number, !self.schedule.has(Outage::Power(number)))?;
        }
        let filters = self.schedule.outages().filter_map(|outage| match outage {
            Outage::Path(nic, from) if self.hosts[nic.host].is_some() => Some((nic, from)),
            _ => None,
        });
        // A host that boots into a partition must be filtered before its ports come up.
        let filtered = self.switch.set_filters(&filters.collect());
        for nic in topology.nics() {
            if let Some(host) = &self.hosts[nic.host]
                && self.switch.set_port(nic, !self.schedule.has(Outage::Cable(nic)))?
            {
                changed.push((nic, host));
            }
        }
        for (nic, host) in changed {
            self.switch.settle(nic, &host.netlink);
            self.update_port_states(nic.host);
        }
        filtered
    }

    /// A host boots with new namespaces, so that none of its old sockets can speak again.
    fn set_power(&mut self, number: usize, is_on: bool) -> Result<()> {
        if let Some(host) = self.hosts[number].take_if(|_| !is_on) {
            // The ports go down first, so that no peer hears of the deaths.
            for nic in self.plan.topology.nics_of(number) {
                self.switch.set_port(nic, false)?;
            }
            let killed = host.kill();
            self.switch.detach(number).and(killed)?;
        } else if is_on && self.hosts[number].is_none() {
            let host = Host::new(number, &self.own)?;
            self.switch.attach(number, host.namespaces.network(), &host.netlink)?;
            self.hosts[number] = Some(host);
        }
        Ok(())
    }
}
