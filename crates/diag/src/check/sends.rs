//! The memory of send requests, from their doorbell until the program can know that they are done.
//!
//! The device reads a buffer at the doorbell, so a later change does no harm here. A card may
//! read it at any time until the completion.

use crate::check::findings::{Findings, Mistake, Severity};
use crate::check::ledger::Ledger;
use crate::check::regions::{Buffer, Regions};
use crate::check::stack::Stack;
use bnxt_re_backend::{Key, QpNum};
use bnxt_re_emulator::hooks::Object;
use bnxt_re_emulator::hooks::Wqe;
use bnxt_re_hw::{Sge, WqeFlags, WqeType};
use bnxt_re_os::pinning::PageRelease;
use std::collections::VecDeque;
use std::fmt;

/// What is needed to look at a buffer again, and to say what has become of it.
pub struct Inspector<'a> {
    pub regions: &'a Regions,
    pub ledger: &'a Ledger,
    pub findings: &'a mut Findings,
}

/// One scatter entry of a request.
struct Loan {
    qp: QpNum,
    /// The request's number among all of its QP's, from 1.
    serial: u64,
    kind: WqeType,
    sge: Sge,
    /// Of the contents at the doorbell, if they must stay so.
    digest: Option<u64>,
    /// Whether nothing has arrived since, which might have told the program that it is done.
    is_certain: bool,
    is_reported: bool,
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { qp, serial, kind, sge, .. } = *self;
        write!(f, "the {} of a {kind} (request {serial} of QP {qp})", Buffer(sge))
    }
}

impl Loan {
    fn severity(&self) -> Severity {
        if self.is_certain || self.kind.fetches() { Severity::Error } else { Severity::Warning }
    }

    fn inspect(&mut self, inspector: &mut Inspector<'_>) {
        let Some(bytes) = inspector.regions.find(self.sge).filter(|_| !self.is_reported) else {
            return;
        };
        if let Some(departure) = &bytes.departure() {
            return self.report(Mistake::Unmapped, self.severity(), Some(departure), inspector);
        }
        match self.digest.map(|before| bytes.digest().map(|now| now == before)) {
            None | Some(Ok(true)) => {}
            Some(Ok(false)) => {
                self.report(Mistake::BufferChanged, self.severity(), None, inspector)
            }
            Some(Err(_)) => self.report(Mistake::Unmapped, self.severity(), None, inspector),
        }
    }

    #[cold]
    fn report(
        &mut self,
        mistake: Mistake,
        severity: Severity,
        departure: Option<&PageRelease>,
        inspector: &mut Inspector<'_>,
    ) {
        self.is_reported = true;
        let (kind, region) = ((severity, mistake, Object::Qp(self.qp)), Key(self.sge.lkey.get()));
        inspector.report_departure(kind, region, departure, || {
            let what = if mistake == Mistake::Unmapped { "was unmapped" } else { "changed" };
            let advice = match severity {
                Severity::Error => "a card may use it until then, so poll for that first",
                Severity::Warning => "that is safe only if a reply showed that it had been sent",
            };
            format!("{self} {what} before its completion; {advice}")
        });
    }
}

/// What one send queue has on loan.
pub struct Loans {
    qp: QpNum,
    loans: VecDeque<Loan>,
    /// The serial numbers of the last request that was posted, was signalled, and is known done.
    posted: u64,
    signalled: u64,
    retired: u64,
    /// Those of the last READ or atomic, and of the last that a fence has followed.
    last_fetch: u64,
    fenced_fetch: u64,
    /// The index that the last request's CQE would hold, and where those wrap.
    index: u32,
    indices: u32,
}

impl Loans {
    pub fn new(qp: QpNum, indices: u32) -> Self {
        let loans = VecDeque::new();
        Self {
            qp,
            loans,
            posted: 0,
            signalled: 0,
            retired: 0,
            last_fetch: 0,
            fenced_fetch: 0,
            index: 0,
            indices,
        }
    }

    /// Counts a request, whether or not it will be carried out.
    pub fn count(&mut self, next_index: u32) {
        (self.posted, self.index) = (self.posted + 1, next_index);
        // No ring holds more, whatever its doorbells say.
        while self.loans.pop_front_if(|loan| loan.serial + (1 << 16) < self.posted).is_some() {}
    }

    /// Takes note of the memory of the request just counted.
    pub fn lend(&mut self, wqe: &Wqe<'_>, inspector: &mut Inspector<'_>) {
        let (qp, serial, kind) = (self.qp, self.posted, wqe.kind);
        if wqe.flags.contains(WqeFlags::SIGNALLED) {
            self.signalled = serial;
        }
        if wqe.is_inline() {
            return;
        }
        // A fence is the way to send what an earlier READ has yet to bring.
        if wqe.flags.intersects(WqeFlags::FENCE | WqeFlags::READ_FENCE) {
            self.fenced_fetch = self.last_fetch;
        }
        let awaits_data = self.fenced_fetch > self.retired;
        if kind.fetches() {
            self.last_fetch = serial;
        }
        for sge in wqe.entries().filter(|sge| sge.length != 0) {
            let bytes = inspector.regions.find(sge);
            let digest =
                bytes.filter(|_| !kind.fetches() && !awaits_data).and_then(|it| it.digest().ok());
            let mut loan =
                Loan { qp, serial, kind, sge, digest, is_certain: true, is_reported: false };
            if let Some(departure) = &bytes.and_then(|bytes| bytes.departure()) {
                inspector.report_stale(Key(sge.lkey.get()), departure, &loan);
                loan.is_reported = true;
            }
            self.loans.push_back(loan);
        }
    }

    pub fn has_certain(&self) -> bool {
        self.loans.back().is_some_and(|loan| loan.is_certain)
    }

    /// Takes the last look at which a change is certainly a mistake.
    pub fn before_news(&mut self, inspector: &mut Inspector<'_>) {
        let certain = self.loans.iter().rev().take_while(|loan| loan.is_certain).count();
        for loan in self.loans.range_mut(self.loans.len() - certain..) {
            loan.inspect(inspector);
            loan.is_certain = false;
        }
    }

    /// The request whose CQE holds this index.
    pub fn serial_of(&self, index: u16) -> u64 {
        let later = (self.index + self.indices - u32::from(index)) % self.indices;
        self.posted.saturating_sub(later.into())
    }

    /// The program is about to learn that the requests up to this one are done.
    pub fn retire(&mut self, serial: u64, inspector: &mut Inspector<'_>) {
        self.retired = serial;
        while let Some(mut loan) = self.loans.pop_front_if(|loan| loan.serial <= serial) {
            loan.inspect(inspector);
        }
    }

    /// As [`Self::retire`], where the program may know already.
    pub fn forgive(&mut self, serial: u64) {
        self.loans.retain(|loan| loan.serial > serial);
    }

    /// A request has failed for its memory. Says so if that is because the memory has gone.
    pub fn blame(&mut self, inspector: &mut Inspector<'_>) {
        let regions = inspector.regions;
        if let Some(loan) = self.loans.iter_mut().find(|loan| regions.is_unmapped(loan.sge)) {
            loan.report(Mistake::Unmapped, Severity::Error, None, inspector);
        }
    }

    /// The device has stopped using all of it.
    pub fn end(&mut self) {
        self.loans.clear();
        self.retired = self.posted;
    }

    pub fn deregister(&mut self, key: Key, findings: &mut Findings) {
        let uses_it = |loan: &Loan| loan.sge.lkey == key.0;
        // With no completion to wait for, the program must have had other news.
        let is_error =
            |loan: &Loan| loan.serial <= self.signalled && (loan.is_certain || loan.kind.fetches());
        let users = self.loans.iter().filter(|loan| uses_it(loan));
        let Some(loan) = users.min_by_key(|loan| !is_error(loan)) else { return };
        let severity = if is_error(loan) { Severity::Error } else { Severity::Warning };
        findings.add(severity, Mistake::Deregistered, Object::Qp(self.qp), || {
            let message = format!(
                "region {key} was deregistered while it held {loan}; poll for the completion, or \
                 destroy the QP, first"
            );
            (message, Stack::capture().frames())
        });
        self.loans.retain(|loan| !uses_it(loan));
    }
}
