//! What is in the tree, and the writing of it.

use super::live;
use crate::identity;
use crate::kernel::DeviceFile;
use crate::settings::{gids, netdev, settings};
use bnxt_re::{Fabric, GidEntry, GidType, Profile};
use nix::libc::{major, minor};
use std::fmt::Display;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

/// How the name of a tree's folder starts.
pub const PREFIX: &str = ".sysfs-";

#[derive(Hash)]
enum Content {
    Line(String),
    /// To this path from the root.
    Link(String),
    /// An empty file, which the hooks show as a character device.
    Device,
}

/// Contents by their paths from the root.
#[derive(Default, Hash)]
struct Tree(Vec<(String, Content)>);

/// Groups of four hexadecimal digits, with colons between.
fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}

impl Tree {
    fn files(&mut self, folder: &str, files: &[(&str, &dyn Display)]) {
        for (name, line) in files {
            self.0.push((format!("{folder}/{name}"), Content::Line(line.to_string())));
        }
    }

    fn link(&mut self, from: String, to: &str) {
        self.0.push((from, Content::Link(to.into())));
    }

    fn describe() -> Self {
        let mut tree = Self::default();
        tree.files("sys/class/infiniband_verbs", &[("abi_version", &6)]);
        tree.files("sys/class/misc/rdma_cm", &[("abi_version", &4)]);
        tree.device_file("sys/class/misc/rdma_cm", DeviceFile::RdmaCm);
        (0..settings().devices).for_each(|device| tree.nic(device));
        tree
    }

    fn device_file(&mut self, folder: &str, file: DeviceFile) {
        let number = format!("{}:{}", major(file.number()), minor(file.number()));
        self.files(folder, &[("dev", &number)]);
        self.0.push((format!("dev/infiniband/{}", file.name()), Content::Device));
    }

    /// Adds a PCI function, and returns its folder.
    fn pci_function(&mut self, device: usize) -> String {
        let address = format!("be00:00:{device:02x}.0");
        let folder = format!("sys/devices/pcibe00:00/{address}");
        let (vendor, part) = (Profile::VENDOR_ID, settings().profile.part_id());
        // The stock provider is matched by this alone, and its table has no Thor2.
        let listed = Profile::Thor.part_id();
        let alias =
            format!("pci:v{vendor:08X}d{listed:08X}sv{vendor:08X}sd{listed:08X}bc02sc00i00");
        self.files(
            &folder,
            &[
                ("vendor", &format!("{vendor:#06x}")),
                ("device", &format!("{part:#06x}")),
                ("class", &"0x020000"),
                ("modalias", &alias),
                ("numa_node", &-1),
            ],
        );
        let (interface, index) = netdev();
        self.files(&format!("{folder}/net/{interface}"), &[("ifindex", &index), ("dev_port", &0)]);
        let driver = "sys/bus/pci/drivers/bnxt_en";
        self.link(format!("{folder}/driver"), driver);
        self.link(format!("{folder}/subsystem"), "sys/bus/pci");
        self.link(format!("{driver}/{address}"), &folder);
        self.link(format!("sys/bus/pci/devices/{address}"), &folder);
        folder
    }

    fn nic(&mut self, device: usize) {
        let (name, file) = (identity::name(device), DeviceFile::Uverbs(device));
        let parent = self.pci_function(device);
        let mut member = |class: &str, name: &str| {
            let folder = format!("{parent}/{class}/{name}");
            self.link(format!("sys/class/{class}/{name}"), &folder);
            self.link(format!("{folder}/device"), &parent);
            folder
        };
        let (nic, verbs) = (member("infiniband", &name), member("infiniband_verbs", &file.name()));
        self.files(&verbs, &[("ibdev", &name), ("abi_version", &1)]);
        self.device_file(&verbs, file);
        let guid = grouped(&identity::guid(device).to_be_bytes());
        self.files(
            &nic,
            &[
                ("node_type", &"1: CA"),
                ("node_guid", &guid),
                ("sys_image_guid", &guid),
                ("node_desc", &format!("Emulated {} NIC", settings().profile)),
                ("fw_ver", &identity::FIRMWARE),
            ],
        );
        self.port(&format!("{nic}/ports/1"));
    }

    fn port(&mut self, port: &str) {
        self.files(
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
        let empty = GidEntry { gid: bnxt_re::Gid::UNSPECIFIED, kind: GidType::RoceV1 };
        for index in 0..identity::GID_SLOTS as usize {
            let entry = gids().get(index).copied().unwrap_or(empty);
            let kind = match entry.kind {
                GidType::RoceV1 => "IB/RoCE v1",
                GidType::RoceV2 => "RoCE v2",
            };
            self.files(
                port,
                &[
                    (&format!("gids/{index}"), &grouped(&entry.gid.octets())),
                    (&format!("gid_attrs/types/{index}"), &kind),
                    (&format!("gid_attrs/ndevs/{index}"), &netdev().0),
                ],
            );
        }
        for (name, line) in live::states(true) {
            self.files(port, &[(name, &line)]);
        }
        for (name, _) in live::COUNTERS {
            self.files(port, &[(name, &0)]);
        }
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        for (name, content) in &self.0 {
            let path = root.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let create = |mode| File::options().write(true).create_new(true).mode(mode).open(&path);
            match content {
                Content::Line(line) => create(0o444)?.write_all(format!("{line}\n").as_bytes())?,
                Content::Device => drop(create(0o666)?),
                // Relative, so that it reads the same from inside the tree and from `/`.
                Content::Link(to) => symlink("../".repeat(name.matches('/').count()) + to, &path)?,
            }
        }
        Ok(())
    }
}

/// The tree's folder. It is named for its contents, so that all of a user's runs can share it.
pub fn find_or_write() -> io::Result<PathBuf> {
    let (tree, mut hasher) = (Tree::describe(), DefaultHasher::new());
    tree.hash(&mut hasher);
    let home = Fabric::home().map_err(io::Error::other)?;
    let root = home.join(format!("{PREFIX}{:016x}", hasher.finish()));
    if !root.exists() {
        let draft = tempfile::tempdir_in(&home)?;
        tree.write(draft.path())?;
        // Another process may have been quicker.
        fs::rename(&draft, &root)
            .or_else(|error| if root.exists() { Ok(()) } else { Err(error) })?;
    }
    root.canonicalize()
}
