//! What happened on a fabric during an interval. This is what `--json` prints.

use super::fabrics::{self, InUse};
use super::rates::{Flow, Window};
use super::sample::{Device, Sample, Sampler};
use super::waits::{Interval, Reason};
use crate::cluster::host_name;
use crate::text::{count, escape_controls};
use anyhow::Result;
use bnxt_re::{Counters, CqId, Fabric, QpNum};
use bnxt_re_backend::Fill;
use bnxt_re_emulator::{QpSnapshot, Snapshot};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

/// The sampling window for a QP so fast that its PSNs could wrap within a whole interval.
const SHORT_WINDOW: Duration = Duration::from_millis(50);
const EXPLANATIONS_KEPT: usize = 100;

#[derive(Default, Serialize)]
pub struct Report {
    pub fabric: String,
    /// The likeliest causes first. QPs of one process that wait for the same reason and peer are
    /// one entry.
    pub waits: Vec<Wait>,
    /// One for each open device.
    pub processes: Vec<Process>,
    /// The stalled QPs first, then the busiest.
    pub qps: Vec<Qp>,
    /// The newest first.
    pub explanations: Vec<Explanation>,
    /// Listed only when this fabric is empty.
    #[serde(skip)]
    pub other_fabrics: Vec<InUse>,
}

#[derive(Serialize)]
pub struct Wait {
    pub pid: u32,
    pub qps: Vec<QpNum>,
    pub reason: Reason,
    pub peer_pid: Option<u32>,
    /// How long the wait has been observed.
    pub seconds: f64,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Stopped,
    Silent,
    Active,
    Polling,
    Armed,
    Idle,
}

#[derive(Serialize)]
pub struct Process {
    pub host: Option<String>,
    pub pid: u32,
    pub rank: Option<u32>,
    pub device: Option<u8>,
    pub state: Activity,
    pub command: String,
    pub qps: Option<usize>,
    pub requested: Option<Flow>,
    pub served: Option<Flow>,
    pub counters: Option<Counters>,
}

#[derive(Default, Serialize)]
pub struct Qp {
    pub host: Option<String>,
    pub pid: u32,
    pub qp: QpNum,
    pub transport: String,
    pub state: String,
    pub peer: Option<QpNum>,
    pub peer_pid: Option<u32>,
    pub sends: Fill,
    pub receives: Fill,
    pub srq: Option<u32>,
    pub send_cq: Cq,
    pub recv_cq: Cq,
    pub packets_out_per_second: Option<f64>,
    pub packets_in_per_second: Option<f64>,
    pub wait: Option<Reason>,
}

#[derive(Default, Serialize)]
pub struct Cq {
    pub id: CqId,
    #[serde(flatten)]
    pub unread: Fill,
    pub exact: bool,
    pub armed: bool,
}

#[derive(Serialize)]
pub struct Explanation {
    pub pid: u32,
    pub text: String,
    /// How often it has happened.
    pub count: u64,
    /// The time since it last happened.
    pub seconds_ago: f64,
}

impl Wait {
    /// The text, and how many other QPs it stands for.
    pub fn sentence(&self) -> String {
        match self.qps.len() - 1 {
            0 => self.text.clone(),
            more => format!("{} The same goes for {}.", self.text, count(more, "more QP")),
        }
    }
}

impl Process {
    fn new(device: &Device, window: Option<Window<'_>>) -> Self {
        let (snapshot, flows) = (device.snapshot.as_ref(), window.map(Window::flows));
        let moves = |flow: &Flow| flow.messages_per_second + flow.bytes_per_second > 0.0;
        let state = match snapshot {
            _ if device.is_stopped => Activity::Stopped,
            None => Activity::Silent,
            _ if flows.iter().flatten().any(moves) => Activity::Active,
            _ if window.is_some_and(|it| it.before.polls != it.now.polls) => Activity::Polling,
            Some(snapshot) if snapshot.cqs.values().any(|cq| cq.is_armed) => Activity::Armed,
            _ => Activity::Idle,
        };
        Self {
            host: device.host.map(host_name),
            pid: device.pid,
            rank: snapshot.and_then(|snapshot| snapshot.identity.rank),
            device: snapshot.map(|snapshot| snapshot.identity.device),
            state,
            command: device.command.line.clone(),
            qps: snapshot.map(|snapshot| snapshot.qps.len()),
            requested: flows.map(|[requested, _]| requested),
            served: flows.map(|[_, served]| served),
            counters: snapshot.map(|snapshot| snapshot.counters),
        }
    }
}

impl Qp {
    fn new(
        device: &Device,
        number: QpNum,
        qp: &QpSnapshot,
        snapshot: &Snapshot,
        all: &Sample,
    ) -> Self {
        let cq = |id| {
            let cq = snapshot.cqs.get(&id).copied().unwrap_or_default();
            Cq { id, unread: cq.unread, exact: cq.is_exact, armed: cq.is_armed }
        };
        let peer = qp.peer_member.and_then(|member| all.get(&member));
        Self {
            host: device.host.map(host_name),
            pid: device.pid,
            qp: number,
            transport: qp.transport.to_string(),
            state: qp.state.to_string(),
            peer: qp.peer,
            peer_pid: peer.map(|device| device.pid).or(qp.peer_process),
            sends: qp.sends,
            receives: qp.receives,
            srq: qp.srq.map(|srq| srq.0),
            send_cq: cq(qp.send_cq),
            recv_cq: cq(qp.recv_cq),
            ..Self::default()
        }
    }

    /// Rates are ranked by their magnitude, so that rows do not swap places at each refresh.
    fn rank(&self) -> impl Ord + use<> {
        let rates = [self.packets_out_per_second, self.packets_in_per_second];
        let magnitude = (rates.into_iter().flatten().sum::<f64>().ceil() as u64).checked_ilog10();
        let trouble = self.wait.filter(|&reason| reason != Reason::NoMessage);
        let order = (trouble.is_none(), trouble, Reverse(magnitude), self.wait.is_none());
        (order, self.sends.used == 0, self.state == "RTS", self.pid, self.qp)
    }
}

fn window<'a>(before: &'a Sample, member: &u64, now: &'a Device) -> Option<Window<'a>> {
    Some(Window { before: before.get(member)?.snapshot.as_ref()?, now: now.snapshot.as_ref()? })
}

/// Follows one fabric from report to report.
pub struct Observer {
    sampler: Sampler,
    last: Sample,
    last_taken: Instant,
    /// When each QP was first seen to wait as it does now, by member and QP number.
    since: HashMap<(u64, QpNum, Reason), Instant>,
    /// The last time and the count of each explanation, by process and text. They are kept after
    /// the process exits.
    explained: HashMap<(u32, String), (SystemTime, u64)>,
}

impl Observer {
    pub fn new(fabric: Fabric) -> Result<Self> {
        let mut sampler = Sampler::new(fabric)?;
        Ok(Self {
            last: sampler.take()?,
            last_taken: Instant::now(),
            sampler,
            since: HashMap::new(),
            explained: HashMap::new(),
        })
    }

    /// Waits until the last sample is `interval` old, and reports on the time since.
    pub fn report_after(&mut self, interval: Duration) -> Result<Report> {
        sleep(interval.saturating_sub(self.last_taken.elapsed()));
        let (mut now, mut short_start) = (self.sampler.take()?, None);
        let mut windows = now.iter().filter_map(|(id, device)| window(&self.last, id, device));
        if windows.any(Window::may_wrap) {
            sleep(SHORT_WINDOW);
            short_start = Some(std::mem::replace(&mut now, self.sampler.take()?));
        }
        let report = self.compare(&now, short_start.as_ref());
        (self.last, self.last_taken) = (now, Instant::now());
        Ok(report)
    }

    fn explanations(&mut self, sample: &Sample) -> Vec<Explanation> {
        for device in sample.values() {
            for it in device.snapshot.iter().flat_map(|snapshot| &snapshot.explanations) {
                self.explained
                    .insert((device.pid, escape_controls(&it.sentence)), (it.last, it.count));
            }
        }
        let mut all: Vec<_> = self.explained.drain().collect();
        all.sort_by_key(|&(_, (last, _))| Reverse(last));
        all.truncate(EXPLANATIONS_KEPT);
        self.explained.extend(all.iter().cloned());
        let explanation = |((pid, text), (last, count)): (_, (SystemTime, _))| {
            let seconds_ago = last.elapsed().unwrap_or_default().as_secs_f64();
            Explanation { pid, text, count, seconds_ago }
        };
        all.into_iter().map(explanation).collect()
    }

    fn compare(&mut self, sample: &Sample, short_start: Option<&Sample>) -> Report {
        let mut report = Report {
            fabric: fabrics::name_of(&self.sampler.fabric),
            explanations: self.explanations(sample),
            other_fabrics: if sample.is_empty() { fabrics::in_use() } else { Vec::new() },
            ..Report::default()
        };
        let (earlier, mut groups) = (std::mem::take(&mut self.since), HashMap::new());
        for (member, device) in sample {
            let whole = window(&self.last, member, device);
            let process = Process::new(device, whole);
            let is_starved = matches!(process.state, Activity::Polling | Activity::Armed);
            report.processes.push(process);
            let Some(now) = &device.snapshot else { continue };
            let interval =
                whole.map(|Window { before, now }| Interval { sample, before, now, is_starved });
            let brief =
                short_start.map_or(whole, |short_start| window(short_start, member, device));
            for (&number, qp) in &now.qps {
                let mut row = Qp::new(device, number, qp, now, sample);
                [row.packets_out_per_second, row.packets_in_per_second] = brief
                    .and_then(|brief| Some(brief.packets(brief.before.qps.get(&number)?, qp)))
                    .unwrap_or_default();
                if let Some((reason, words)) =
                    interval.as_ref().and_then(|it| it.examine(number, qp))
                {
                    let since =
                        *earlier.get(&(*member, number, reason)).unwrap_or(&self.last_taken);
                    self.since.insert((*member, number, reason), since);
                    let group = groups.entry((member, reason, row.peer_pid));
                    let wait = group.or_insert_with(|| Wait {
                        pid: device.pid,
                        qps: Vec::new(),
                        reason,
                        peer_pid: row.peer_pid,
                        seconds: since.elapsed().as_secs_f64(),
                        text: format!("QP {number} of {} {words}.", device.name()),
                    });
                    wait.qps.push(number);
                    row.wait = Some(reason);
                }
                report.qps.push(row);
            }
        }
        report.waits = groups.into_values().collect();
        report.waits.sort_by_key(|wait| (wait.reason, wait.pid, wait.qps[0]));
        report.processes.sort_by_key(|it| (it.state.min(Activity::Active), it.pid, it.device));
        report.qps.sort_by_cached_key(Qp::rank);
        report
    }
}
