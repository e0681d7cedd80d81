//! What Linux's PCI core puts in `/sys` for a device.

use super::tree::{Content, Tree};
use crate::device::settings::{netdev, settings};
use bnxt_re::Profile;

/// An Ethernet controller.
const CLASS: u32 = 0x02_0000;
const DRIVER: &str = "/sys/bus/pci/drivers/bnxt_en";
/// Six BARs and the ROM.
const RESOURCES: usize = 7;

/// The host's online processors, as a list and as a mask. A device on no NUMA node is local to all.
fn processors() -> Option<(String, String)> {
    let read = |name| std::fs::read_to_string(format!("/sys/devices/system/cpu/{name}")).ok();
    let (online, possible) = (read("online")?, read("possible")?);
    let count = possible.trim().rsplit([',', '-']).next()?.parse::<usize>().ok()? + 1;
    let mut words = vec![0_u32; count.div_ceil(32)];
    for range in online.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for processor in first.parse::<usize>().ok()?..=last.parse().ok()? {
            *words.get_mut(processor / 32)? |= 1 << (processor % 32);
        }
    }
    let text = |(index, word): (usize, &u32)| {
        format!("{word:0digits$x}", digits = (count - 32 * index).min(32).div_ceil(4))
    };
    let mask: Vec<_> = words.iter().enumerate().rev().map(text).collect();
    Some((online.trim().into(), mask.join(",")))
}

/// The standard header of the PCI configuration space, which is all that a non-root user can read.
fn configuration(vendor: u16, part: u16) -> Vec<u8> {
    const MEMORY_AND_BUS_MASTER: u32 = 0b110;
    let mut words = [0; 16];
    let ids = u32::from(part) << 16 | u32::from(vendor);
    (words[0], words[1], words[2], words[11]) = (ids, MEMORY_AND_BUS_MASTER, CLASS << 8, ids);
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Adds a device's PCI function, and returns its directory.
pub fn function(tree: &mut Tree, device: usize) -> String {
    let address = format!("be00:00:{device:02x}.0");
    let dir = format!("/sys/devices/pcibe00:00/{address}");
    let (vendor, part) = (Profile::VENDOR_ID, settings().profile.part_id());
    let alias = format!("pci:v{vendor:08X}d{part:08X}sv{vendor:08X}sd{part:08X}bc02sc00i00");
    let uevent = format!(
        "DRIVER=bnxt_en\nPCI_CLASS={CLASS:04X}\nPCI_ID={vendor:04X}:{part:04X}\n\
         PCI_SUBSYS_ID={vendor:04X}:{part:04X}\nPCI_SLOT_NAME={address}\nMODALIAS={alias}"
    );
    let speed = match settings().profile {
        Profile::Thor => "16.0 GT/s PCIe",
        Profile::Thor2 => "32.0 GT/s PCIe",
    };
    let unassigned = format!("{0:#018x} {0:#018x} {0:#018x}", 0);
    tree.files(
        &dir,
        &[
            ("vendor", &format!("{vendor:#06x}")),
            ("device", &format!("{part:#06x}")),
            ("subsystem_vendor", &format!("{vendor:#06x}")),
            ("subsystem_device", &format!("{part:#06x}")),
            ("class", &format!("{CLASS:#08x}")),
            ("revision", &"0x00"),
            ("modalias", &alias),
            ("uevent", &uevent),
            ("numa_node", &-1),
            ("irq", &0),
            ("enable", &1),
            ("power_state", &"D0"),
            ("driver_override", &"(null)"),
            ("dma_mask_bits", &64),
            ("consistent_dma_mask_bits", &64),
            ("current_link_speed", &speed),
            ("max_link_speed", &speed),
            ("current_link_width", &16),
            ("max_link_width", &16),
            ("resource", &[unassigned.as_str(); RESOURCES].join("\n")),
        ],
    );
    if let Some((list, mask)) = processors() {
        tree.files(&dir, &[("local_cpulist", &list), ("local_cpus", &mask)]);
    }
    tree.add(format!("{dir}/config"), Content::Fixed(configuration(vendor, part)));
    let (interface, index) = netdev(device);
    tree.files(&format!("{dir}/net/{interface}"), &[("ifindex", &index), ("dev_port", &0)]);
    tree.link(format!("{dir}/driver"), DRIVER);
    tree.link(format!("{dir}/subsystem"), "/sys/bus/pci");
    tree.link(format!("{DRIVER}/{address}"), &dir);
    tree.link(format!("{DRIVER}/module"), "/sys/module/bnxt_en");
    tree.link(format!("/sys/bus/pci/devices/{address}"), &dir);
    dir
}
