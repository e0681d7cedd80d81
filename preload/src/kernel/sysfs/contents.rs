//! What Linux's RDMA core and its bnxt_re driver put in `/sys` and `/dev`.

use super::live::DynamicFile;
use super::pci;
use super::tree::{Content, DEVICES, Tree};
use crate::device::settings::{gids, netdev, settings};
use crate::device::{identity, removal};
use crate::kernel::device_file::DeviceFile;
use bnxt_re::{Gid, GidEntry, GidType, Profile};
use nix::libc::{major, minor};
use std::collections::BTreeSet;
use std::sync::OnceLock;

/// Groups of four hexadecimal digits, with colons between.
fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

/// The tree without some devices, in a list that needs no lock to read.
struct Variant {
    removed: BTreeSet<u8>,
    tree: Tree,
    next: OnceLock<Box<Variant>>,
}

/// The tree of the devices that are present now. Each is built when it is first needed.
pub fn tree() -> &'static Tree {
    static VARIANTS: OnceLock<Box<Variant>> = OnceLock::new();
    let (removed, mut place) = (removal::removed(), &VARIANTS);
    let build = || {
        let (tree, removed) = (describe(&removed), removed.clone());
        Box::new(Variant { removed, tree, next: OnceLock::new() })
    };
    loop {
        match place.get_or_init(build) {
            variant if variant.removed == removed => return &variant.tree,
            variant => place = &variant.next,
        }
    }
}

fn describe(removed: &BTreeSet<u8>) -> Tree {
    let mut tree = Tree::default();
    tree.add("/sys/class/infiniband", Content::Directory);
    tree.files("/sys/class/infiniband_verbs", &[("abi_version", &6)]);
    for module in ["bnxt_en", "bnxt_re"] {
        tree.files(&format!("/sys/module/{module}"), &[("initstate", &"live")]);
    }
    let manager = "/sys/class/misc/rdma_cm";
    tree.link(format!("{manager}/subsystem"), "/sys/class/misc");
    device_file(&mut tree, manager, DeviceFile::RdmaCm);
    for device in 0..settings().devices {
        // The PCI function stays, as when the RDMA driver is unbound from it.
        let parent = pci::function(&mut tree, device);
        if !removed.contains(&(device as u8)) {
            nic(&mut tree, device, &parent);
        }
    }
    tree
}

/// Adds a character device, and returns its number as `MAJOR:MINOR`.
fn device_file(tree: &mut Tree, dir: &str, file: DeviceFile) -> String {
    let (major, minor, name) = (major(file.number()), minor(file.number()), file.name());
    let number = format!("{major}:{minor}");
    let uevent = format!("MAJOR={major}\nMINOR={minor}\nDEVNAME=infiniband/{name}\nDEVMODE=0666");
    tree.files(dir, &[("dev", &number), ("abi_version", &file.abi_version()), ("uevent", &uevent)]);
    tree.add(format!("{DEVICES}/{name}"), Content::Device(file));
    number
}

fn nic(tree: &mut Tree, device: usize, parent: &str) {
    let (name, file) = (identity::name(device), DeviceFile::Uverbs(device));
    let mut member = |class: &str, name: &str| {
        let dir = format!("{parent}/{class}/{name}");
        tree.link(format!("/sys/class/{class}/{name}"), &dir);
        tree.link(format!("{dir}/device"), parent);
        tree.link(format!("{dir}/subsystem"), &format!("/sys/class/{class}"));
        dir
    };
    let (nic, verbs) = (member("infiniband", &name), member("infiniband_verbs", &file.name()));
    tree.files(&verbs, &[("ibdev", &name)]);
    let number = device_file(tree, &verbs, file);
    tree.link(format!("/sys/dev/char/{number}"), &verbs);
    let guid = grouped(&identity::guid(device).to_be_bytes());
    let description = format!("Emulated {} NIC", settings().profile);
    tree.files(
        &nic,
        &[
            ("node_type", &"1: CA"),
            ("node_guid", &guid),
            ("sys_image_guid", &guid),
            ("node_desc", &description),
            ("fw_ver", &identity::FIRMWARE),
            ("uevent", &format!("NAME={name}")),
            // The bnxt_re driver adds these two, and reports the vendor id as `hw_rev`.
            ("hca_type", &description),
            ("hw_rev", &format!("{:#x}", Profile::VENDOR_ID)),
        ],
    );
    port(tree, &format!("{nic}/ports/1"), device);
}

fn port(tree: &mut Tree, port: &str, device: usize) {
    tree.files(
        port,
        &[
            ("cap_mask", &format!("{:#010x}", identity::PORT_CAPS)),
            ("pkeys/0", &format!("{:#06x}", identity::DEFAULT_PKEY)),
            ("link_layer", &"Ethernet"),
            ("rate", &"100 Gb/sec (4X EDR)"),
            ("lid", &"0x0"),
            ("lid_mask_count", &0),
            ("sm_lid", &"0x0"),
            ("sm_sl", &0),
        ],
    );
    let has_address = !settings().addresses.all().is_empty();
    for index in 0..identity::GID_SLOTS as usize {
        let entry = gids(device).get(index).copied();
        let kind = entry.map(|entry| match entry.kind {
            GidType::RoceV2 => "RoCE v2",
            _ => "IB/RoCE v1",
        });
        let gid = |gid: Gid| grouped(&gid.octets());
        for (dir, text, empty) in [
            ("gids", entry.map(|entry| gid(entry.gid)), Some(gid(Gid::UNSPECIFIED))),
            ("gid_attrs/types", kind.map(String::from), None),
            ("gid_attrs/ndevs", entry.map(|_| netdev(device).0.into()), None),
        ] {
            let content = match [text, empty].map(|line| line.map(|line| line + "\n")) {
                [Some(text), empty] if has_address && GidEntry::OF_ADDRESS.contains(&index) => {
                    Content::OfAddress { device, text, empty }
                }
                [Some(text), _] | [None, Some(text)] => Content::Fixed(text.into()),
                [None, None] => Content::Unreadable,
            };
            tree.add(format!("{port}/{dir}/{index}"), content);
        }
    }
    for file in DynamicFile::all() {
        tree.add(format!("{port}/{}", file.path()), Content::Dynamic(device, file));
    }
}
