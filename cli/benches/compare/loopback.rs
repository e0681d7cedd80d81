//! A network with only loopback in it. The peers' servers listen on every address that exists,
//! and have no option against it.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};
use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

pub const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;

/// Moves this process, which must have one thread, into a network namespace of its own.
pub fn isolate() -> Result<()> {
    if unshare(CloneFlags::CLONE_NEWNET).is_err() {
        as_ordinary_user().context(
            "cannot make a network namespace for the peers' servers: allow user namespaces, or \
             run as root",
        )?;
    }
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ };
    let (socket, request) = (UnixDatagram::unbound()?, libc::ifreq { ifr_name, ifr_ifru });
    // SAFETY: this request only reads an `ifreq`, which outlives the call.
    let outcome = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) };
    Errno::result(outcome).map(drop).context("cannot bring up loopback")
}

fn as_ordinary_user() -> Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    Ok(fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?)
}

pub fn fresh_port() -> Result<u16> {
    Ok(TcpListener::bind((ADDRESS, 0))?.local_addr()?.port())
}

/// Whether a server is ready. Connecting to find out would use up its one connection.
pub fn is_listening(port: u16) -> bool {
    let listener = format!(":{port:04X} 00000000:0000 0A ");
    fs::read_to_string("/proc/self/net/tcp").is_ok_and(|table| table.contains(&listener))
}
