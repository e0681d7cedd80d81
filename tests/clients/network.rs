//! Hosts on a network of the test's own. It takes root to make them.
//!
//! ```ignore
//! let [a, b] = network::pair(Family::V4);
//! let (near, far) = (Lab::new(Stack::Debian).on(&a), Lab::new(Stack::Debian).on(&b));
//! let server = far.start("ibv_rc_pingpong -g 3").listening_on(18515);
//! near.run(&format!("ibv_rc_pingpong -g 3 {}", b.address()));
//! ```

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv6Addr};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

/// Enough for a path MTU of 4096.
pub const MTU: u16 = 4200;

#[derive(Clone, Copy, Debug)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    /// An address of those that are reserved for documentation.
    pub fn address(self, number: u8) -> IpAddr {
        match self {
            Self::V4 => [192, 0, 2, number].into(),
            Self::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()).into(),
        }
    }
}

/// A process that keeps namespaces alive. It exits when its input closes, so even a test that is
/// killed leaves nothing behind.
struct NamespaceHolder(Child);

impl Drop for NamespaceHolder {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Namespaces with a name, a `/sys` and interfaces of their own. They go with the last clone.
#[derive(Clone)]
pub struct Host {
    holder: Arc<NamespaceHolder>,
    address: IpAddr,
}

impl Host {
    /// One that has only loopback so far.
    pub fn new(family: Family, number: u8) -> Self {
        let setup = format!(
            "hostname host{number} && mount -t sysfs sys /sys && ip link set lo up && echo && exec cat"
        );
        let mut command = Command::new("unshare");
        command.args(["--net", "--uts", "--mount", "sh", "-c", &setup]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let is_ready = BufReader::new(child.stdout.take().unwrap()).lines().next().is_some();
        let holder = Arc::new(NamespaceHolder(child));
        assert!(is_ready, "cannot make namespaces, which takes root");
        Self { holder, address: family.address(number) }
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// A process that is in its namespaces.
    pub fn pid(&self) -> u32 {
        self.holder.0.id()
    }

    /// A command that enters it. Options of `nsenter` may follow, and then a program.
    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--uts", "--mount", "--target", &self.pid().to_string()]);
        command
    }

    /// Runs a script there as root, and gives its output. It must succeed.
    pub fn administer(&self, script: &str) -> String {
        let output = self.enter().args(["sh", "-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Gives its address to its interface `eth0`, and brings that up.
    pub fn configure(&self) {
        let subnet = if self.address.is_ipv4() { "24" } else { "64 nodad" };
        self.administer(&format!(
            "ip address add {}/{subnet} dev eth0; ip link set eth0 mtu {MTU} up",
            self.address
        ));
    }

    fn cable(&self, name: &str, to: &Self) {
        self.administer(&format!("ip link add {name} type veth peer eth0 netns {}", to.pid()));
    }

    fn await_carrier(&self) {
        self.administer(
            "timeout 60 sh -c 'until grep -qx up /sys/class/net/eth0/operstate; do sleep 0.02; done'",
        );
    }

    /// Has nftables drop the RoCE packets that arrive and meet a condition, which may be empty.
    pub fn drop_packets(&self, condition: &str) {
        self.administer(&format!(
            "nft add table inet loss
            nft add chain inet loss in '{{ type filter hook input priority 0; }}'
            nft add rule inet loss in udp dport 4791 {condition} counter drop"
        ));
    }

    /// How many it has dropped.
    pub fn dropped(&self) -> u64 {
        let rules = self.administer("nft list table inet loss");
        let mut words = rules.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).unwrap().parse().unwrap()
    }

    /// Has GSO batches segmented as they leave, as on a wire. A veth would pass them whole.
    pub fn segment(&self) {
        self.administer("ip link set eth0 gso_max_segs 1");
    }
}

/// Hosts 1 and 2, at the ends of a veth pair.
pub fn pair(family: Family) -> [Host; 2] {
    let hosts = [1, 2].map(|number| Host::new(family, number));
    hosts[0].cable("eth0", &hosts[1]);
    hosts.iter().for_each(Host::configure);
    hosts.iter().for_each(Host::await_carrier);
    hosts
}

/// Hosts 1 to `N`, on a bridge in the first.
pub fn bridged<const N: usize>(family: Family) -> [Host; N] {
    let hosts: [Host; N] = std::array::from_fn(|index| Host::new(family, index as u8 + 1));
    hosts[0].administer("ip link add eth0 type bridge");
    for (index, host) in hosts.iter().enumerate().skip(1) {
        hosts[0].cable(&format!("port{index}"), host);
        hosts[0].administer(&format!("ip link set port{index} mtu {MTU} master eth0 up"));
    }
    hosts.iter().for_each(Host::configure);
    hosts.iter().for_each(Host::await_carrier);
    hosts
}
