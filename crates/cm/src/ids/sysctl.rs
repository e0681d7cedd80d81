//! The settings of Linux's network stack that rdma_cm obeys.

use bnxt_re_os::uncancelled;
use std::ops::RangeInclusive;

pub struct Sysctls {
    /// `net.ipv4.ip_local_port_range`.
    pub ephemeral_ports: RangeInclusive<u16>,
    /// `net.ipv6.bindv6only`.
    pub ipv6_only: bool,
}

fn numbers<const N: usize>(name: &str) -> Option<[u16; N]> {
    let text = uncancelled(|| std::fs::read_to_string(format!("/proc/sys/net/{name}"))).ok()?;
    let numbers: Vec<_> = text.split_whitespace().map_while(|word| word.parse().ok()).collect();
    numbers.try_into().ok()
}

impl Sysctls {
    /// A setting that cannot be read gets Linux's default.
    pub fn read() -> Self {
        let range = numbers("ipv4/ip_local_port_range").filter(|[low, high]| low <= high);
        let [low, high] = range.unwrap_or([32768, 60999]);
        Self { ephemeral_ports: low..=high, ipv6_only: numbers("ipv6/bindv6only") == Some([1]) }
    }
}
