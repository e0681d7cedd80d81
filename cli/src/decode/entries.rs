//! Cutting bytes into WQEs, CQEs or doorbells, and finding what is wrong with each.

use anyhow::{Result, ensure};
use bnxt_re::Profile;
use bnxt_re::hw::{
    Cqe, CqeType, Decode, Doorbell, HEADER_SLOTS, MAX_SGE, ReceiveStatus, RequesterStatus,
    SLOT_BYTES, STATIC_SLOTS, WqeBytes, WqeType,
};

pub struct Entry {
    /// Where it starts among the bytes.
    pub at: usize,
    pub title: String,
    pub fields: Vec<(&'static str, String)>,
    pub defect: Option<String>,
}

#[derive(Default)]
pub struct Entries {
    pub list: Vec<Entry>,
    /// What was left undecoded, and why.
    pub note: Option<String>,
}

impl Entries {
    fn push(&mut self, at: usize, noun: &str, layout: &impl Decode, defect: Option<String>) {
        let mut fields = Vec::new();
        layout.fields(&mut |name, value| fields.push((name, value.to_string())));
        self.list.push(Entry { at, title: format!("{} {noun}", layout.title()), fields, defect });
    }

    pub fn are_valid(&self) -> bool {
        self.list.iter().all(|entry| entry.defect.is_none())
    }
}

/// Splits the bytes into entries of `N` words, each with its byte offset.
fn runs<const N: usize>(bytes: &[u8], noun: &str) -> Result<Vec<(usize, [u64; N])>> {
    let (size, given) = (8 * N, bytes.len());
    ensure!(given.is_multiple_of(size), "a {noun} has {size} bytes, but the input has {given}");
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
    Ok((0..).step_by(size).zip(words.as_chunks().0.iter().copied()).collect())
}

fn unknown(field: &str, code: u8, is_known: bool) -> Option<String> {
    (!is_known).then(|| format!("{field} {code} is not one that this device knows"))
}

pub fn doorbells(bytes: &[u8]) -> Result<Entries> {
    let mut entries = Entries::default();
    for (at, [word]) in runs(bytes, "doorbell")? {
        let doorbell = Doorbell::from_bits(u64::from_le(word));
        let (kind, stray) = (doorbell.kind(), doorbell.stray_bits());
        let stray = (stray != 0).then(|| format!("the bits {stray:#x} belong to no field"));
        let defect = unknown("type", kind.0, kind.is_known()).or(stray);
        if !doorbell.valid() {
            entries.note = Some("The valid bit is clear, as older drivers leave it.".into());
        }
        entries.push(at, "doorbell", &doorbell, defect);
    }
    Ok(entries)
}

pub fn cqes(bytes: &[u8]) -> Result<Entries> {
    let mut entries = Entries::default();
    for (at, words) in runs(bytes, "CQE")? {
        let cqe = Cqe::from_words(words);
        let (kind, status) = (cqe.control.kind(), cqe.control.status());
        let has_known_status = match kind {
            CqeType::REQUESTER => RequesterStatus(status).is_known(),
            CqeType::RC_RECEIVE | CqeType::UD_RECEIVE => ReceiveStatus(status).is_known(),
            _ => true,
        };
        let defect = unknown("type", kind.0, kind.is_known());
        let defect = defect.or(unknown("status", status, has_known_status));
        if words == [0; Cqe::WORDS] {
            entries.note = Some("A CQE of all zeros has not been written yet.".into());
        }
        entries.push(at, "CQE", &cqe, defect);
    }
    Ok(entries)
}

fn wqe_defect(wqe: &WqeBytes<'_>, given: usize, chip: Option<Profile>) -> Option<String> {
    let (kind, slots, size) = (wqe.control().kind, wqe.control().slots(), wqe.size());
    let most = HEADER_SLOTS + chip.map_or(MAX_SGE as u32, Profile::max_sge);
    let length = u64::from(wqe.header().length());
    let held =
        wqe.inline().len() as u64 + wqe.entries().map(|sge| u64::from(sge.length)).sum::<u64>();
    Some(if !kind.is_known() {
        format!("type {kind} is not one that this device knows")
    } else if !(HEADER_SLOTS..=most).contains(&slots) {
        let on = chip.map(|chip| format!(" on {chip}")).unwrap_or_default();
        format!("its size is {slots} slots, but a WQE{on} has {HEADER_SLOTS} to {most}")
    } else if given < size {
        format!("it has {slots} slots, which is {size} bytes, but the input has only {given}")
    } else if kind == WqeType::RECEIVE || kind.is_local() && !wqe.is_datagram() {
        return None;
    } else if wqe.is_datagram() && !matches!(kind, WqeType::SEND | WqeType::SEND_WITH_IMM) {
        format!("a UD QP cannot do {kind}")
    } else if kind.fetches() && wqe.is_inline() {
        format!("{kind} cannot be inline")
    } else if held < length {
        format!("its length is {length}, but its data has only {held} bytes")
    } else {
        return None;
    })
}

/// Only the chip says where a second WQE starts, so without one this decodes the first alone.
pub fn wqes(bytes: &[u8], chip: Option<Profile>, is_datagram: bool) -> Result<Entries> {
    let (header, given) = (WqeBytes::HEADER, bytes.len());
    ensure!(given >= header, "a WQE has at least {header} bytes, but the input has {given}");
    let (mut entries, mut at) = (Entries::default(), 0);
    while let Some(wqe) = WqeBytes::new(&bytes[at..], is_datagram) {
        let defect = wqe_defect(&wqe, given - at, chip);
        let (stride, advice) = match chip {
            Some(Profile::Thor) => (Some((STATIC_SLOTS * SLOT_BYTES) as usize), ""),
            _ if defect.is_some() => (None, ""),
            Some(_) if wqe.control().kind != WqeType::RECEIVE => (Some(wqe.size()), ""),
            Some(_) => (None, " On thor2, the spacing of receives depends on their queue."),
            None => (None, " If they are more WQEs, give --profile."),
        };
        entries.push(at, "WQE", &wqe, defect);
        at = given.min(at + stride.unwrap_or(wqe.size().max(header)));
        if bytes[at..].iter().all(|&byte| byte == 0) {
            break;
        }
        if stride.is_none() || given - at < header {
            entries.note = Some(format!("The last {} bytes were not decoded.{advice}", given - at));
            break;
        }
    }
    Ok(entries)
}
