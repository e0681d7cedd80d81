//! The replies about devices, their ports and their device files.

use super::abi::Attribute as A;
use super::attributes::{Attributes, PORT, Request, nested};
use crate::device::identity;
use crate::device::settings::netdev;
use crate::kernel::device_file::DeviceFile;
use crate::kernel::sysfs::live;
use nix::errno::Errno;

const NODE_CA: u8 = 1;
/// `RDMA_DRIVER_BNXT_RE`, by which libibverbs picks the provider.
const DRIVER_ID: u32 = 6;
const COUNTER_TABLE: [A; 2] = [A::STAT_HWCOUNTERS, A::STAT_HWCOUNTER_ENTRY];

pub fn device(device: usize) -> Attributes {
    // In this reply, `PORT_INDEX` holds the number of ports.
    Attributes::of_device(device)
        .put(A::PORT_INDEX, PORT)
        .put(A::CAP_FLAGS, u64::from(identity::DEVICE_CAPS))
        .text(A::FW_VERSION, identity::FIRMWARE)
        .put(A::NODE_GUID, identity::guid(device))
        .put(A::SYS_IMAGE_GUID, identity::guid(device))
        .put(A::DEV_NODE_TYPE, NODE_CA)
        .put(A::DEV_DIM, false)
        .text(A::DEV_PROTOCOL, "roce")
}

pub fn port(device: usize) -> Attributes {
    let (state, physical_state) = identity::port_states(live::is_port_up(device));
    let (interface, index) = netdev(device);
    Attributes::of_port(device)
        .put(A::PORT_STATE, state)
        .put(A::PORT_PHYS_STATE, physical_state)
        .put(A::NDEV_INDEX, index)
        .text(A::NDEV_NAME, interface)
}

/// Devices are seen from every network namespace, and `fork` needs no preparation.
pub fn system() -> Attributes {
    Attributes::default().put(A::SYS_NETNS_MODE, true).put(A::SYS_COPY_ON_FORK, true)
}

pub fn device_file(request: &Request<'_>) -> Result<Attributes, Errno> {
    let client = request.text(A::CHARDEV_TYPE)?;
    let device = request.has(A::DEV_INDEX).then(|| request.device()).transpose()?;
    let file = match (client.as_str(), device, request.names_port()?) {
        (_, None, true) | ("uverbs", _, true) => return Err(Errno::EINVAL),
        ("uverbs", Some(device), _) => DeviceFile::Uverbs(device),
        // If it gets rdma_cm's device number here, librdmacm waits 5 s for udev after any failed
        // open, and loses the errno. Otherwise it reads sysfs.
        _ => return Err(Errno::EOPNOTSUPP),
    };
    // For device numbers this small, glibc's encoding is the same as the kernel's.
    Ok(Attributes::default()
        .put(A::UVERBS_DRIVER_ID, DRIVER_ID)
        .put(A::CHARDEV, file.number())
        .put(A::CHARDEV_ABI, u64::from(file.abi_version()))
        .text(A::CHARDEV_NAME, &file.name()))
}

fn hardware_counters() -> impl Iterator<Item = (Attributes, live::Reading)> {
    live::COUNTERS.into_iter().filter_map(|(file, reading)| {
        let name = file.strip_prefix("hw_counters/")?;
        Some((Attributes::default().text(A::STAT_HWCOUNTER_ENTRY_NAME, name), reading))
    })
}

pub fn counters(device: usize) -> Result<Attributes, Errno> {
    let counters = live::counters(device)?;
    let entries = hardware_counters()
        .map(|(named, reading)| named.put(A::STAT_HWCOUNTER_ENTRY_VALUE, reading(&counters)));
    Ok(Attributes::of_port(device).table(nested(COUNTER_TABLE), entries))
}

pub fn counter_names(device: usize) -> Attributes {
    let entries = (0_u32..)
        .zip(hardware_counters())
        .map(|(index, (named, _))| named.put(A::STAT_HWCOUNTER_INDEX, index));
    Attributes::of_port(device).table(nested(COUNTER_TABLE), entries)
}
