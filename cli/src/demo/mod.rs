//! `bnxt-re demo`: each kind of RDMA between two processes, checked and explained.

mod rings;

use crate::pair::{Partner, Role};
use anyhow::{Context, Result, ensure};
use bnxt_re::{Access, Completion, Device, QueuePair, RemoteAddress, Request, Source, Status};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const REGION_BYTES: usize = 4096;
/// Offsets in the target's region.
const COUNTER: usize = 0;
const INBOX: usize = 64;
const NOTICE: usize = 128;

const GREETING: &str = "hello, target";
const WRITTEN: &str = "written while you slept";
const NOTICE_TEXT: &str = "read while I slept";

/// What the initiator asks the target over their socket, to check a result from the other end.
#[derive(Serialize, Deserialize)]
enum Question {
    Received,
    Inbox,
    Counter,
}

fn connect(partner: &mut Partner) -> Result<QueuePair> {
    let mut qp = Device::open_on(&partner.fabric)?.alloc_pd()?.qp().rc()?;
    partner.connect(std::slice::from_mut(&mut qp))?;
    Ok(qp)
}

/// The target: it opens a region, posts one receive, and sleeps between questions.
pub fn serve(partner: &mut Partner) -> Result<()> {
    let mut qp = connect(partner)?;
    let region = qp.pd().region(REGION_BYTES, Access::REMOTE)?;
    region.word(COUNTER).store(7, Release);
    region.write(NOTICE, NOTICE_TEXT.as_bytes());
    qp.post_recv(0, qp.pd().buffer(64)?)?;
    partner.send(&(std::process::id(), qp.number(), region.remote()))?;
    while let Some(question) = partner.receive()? {
        partner.send(&match question {
            Question::Received => text(qp.recv_cq().wait(TIMEOUT)?.ok()?.data()),
            Question::Inbox => text(&region.to_vec()[INBOX..][..WRITTEN.len()]),
            Question::Counter => region.word(COUNTER).load(Acquire).to_string(),
        })?;
    }
    Ok(())
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

struct Initiator {
    qp: QueuePair,
    region: RemoteAddress,
    partner: Partner,
}

impl Initiator {
    fn complete(&mut self, request: Request<impl Source>) -> Result<Completion> {
        self.qp.post_send(request)?;
        Ok(self.qp.send_cq().wait(TIMEOUT)?)
    }

    fn confirm(&mut self, question: Question, expected: &str) -> Result<()> {
        self.partner.send(&Some(question))?;
        let found: String = self.partner.receive()?;
        ensure!(found == expected, "the target has {found:?}, and should have {expected:?}");
        Ok(())
    }

    fn atomic(&mut self, request: Request<impl Source>, before: u64, after: u64) -> Result<String> {
        let found = self.complete(request)?.ok()?.fetched();
        ensure!(found == Some(before), "the atomic found {found:?}, and should find {before}");
        self.confirm(Question::Counter, &after.to_string())?;
        Ok(format!("found {before}, and the target's word is now {after}"))
    }

    fn each_operation(&mut self, out: &mut impl Write) -> Result<()> {
        let (pd, region) = (self.qp.pd().clone(), self.region);
        let mut passed = |name: &str, what: String| writeln!(out, "  ok  {name:<6} {what}");

        let _ = self.complete(Request::send(GREETING.as_bytes()))?.ok()?;
        self.confirm(Question::Received, GREETING)?;
        passed("SEND", format!("the target received {GREETING:?}"))?;

        let _ = self.complete(Request::write(WRITTEN.as_bytes(), region.at(INBOX)))?.ok()?;
        self.confirm(Question::Inbox, WRITTEN)?;
        passed("WRITE", format!("the target's memory holds {WRITTEN:?}"))?;

        let read = Request::read(pd.buffer(NOTICE_TEXT.len())?, region.at(NOTICE));
        let notice = text(self.complete(read)?.ok()?.data());
        ensure!(notice == NOTICE_TEXT, "the READ got {notice:?}, and should get {NOTICE_TEXT:?}");
        passed("READ", format!("got {notice:?} from the target's memory"))?;

        let swap = Request::compare_swap(pd.buffer(8)?, region.at(COUNTER), 7, 40);
        passed("CAS", format!("7 for 40: {}", self.atomic(swap, 7, 40)?))?;

        let add = Request::fetch_add(pd.buffer(8)?, region.at(COUNTER), 2);
        Ok(passed("FAA", format!("add 2: {}", self.atomic(add, 40, 42)?))?)
    }

    fn one_request(&mut self, out: &mut impl Write) -> Result<()> {
        let buffer = self.qp.pd().buffer_from(WRITTEN.to_uppercase().as_bytes())?;
        let start = rings::Positions::of(&self.qp)?;
        let _ = self.complete(Request::write(buffer, self.region.at(INBOX)))?.ok()?;
        self.confirm(Question::Inbox, &WRITTEN.to_uppercase())?;
        Ok(start.show_request(&self.qp, out)?)
    }

    fn one_failure(&mut self, out: &mut impl Write) -> Result<()> {
        let failed = self.complete(Request::write(&[0; 16], self.region.at(REGION_BYTES - 8)))?;
        let error = failed.error().context("a WRITE past the region's end succeeded")?;
        ensure!(failed.status() == Status::RemoteAccess, "the WRITE failed wrongly: {error}");
        Ok(writeln!(out, "  {}", error.to_string().replace(": ", ":\n    "))?)
    }
}

/// Runs the demo, as the initiator.
pub fn run(out: &mut impl Write) -> Result<()> {
    let mut partner = Partner::start(Role::Demo)?;
    let qp = connect(&mut partner)?;
    let (pid, peer, region): (u32, bnxt_re::QpNum, RemoteAddress) = partner.receive()?;
    let chip = qp.pd().device().profile()?;
    writeln!(out, "Two processes, each with an emulated Broadcom NIC ({chip}):\n")?;
    writeln!(out, "  initiator  pid {}, QP {}", std::process::id(), qp.number())?;
    writeln!(out, "  target     pid {pid}, QP {peer}, with {REGION_BYTES} bytes open to it")?;

    let mut initiator = Initiator { qp, region, partner };
    writeln!(out, "\nEach operation, with its result checked:\n")?;
    initiator.each_operation(out)?;
    writeln!(out, "\nOne more WRITE, as the rings hold it:")?;
    initiator.one_request(out)?;
    writeln!(out, "\nA failure says why. This WRITE runs past the region's end, on purpose:\n")?;
    initiator.one_failure(out)?;

    let Initiator { qp, mut partner, .. } = initiator;
    drop(qp);
    partner.send(&None::<Question>)?;
    partner.finish()?;
    Ok(writeln!(out, "\nAll checks passed.")?)
}
