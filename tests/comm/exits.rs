//! A process that exits without leaving its job first delivers what it has sent.

use crate::ranks::*;
use crate::support::*;
use bnxt_re::Fabric;
use bnxt_re::comm::{Error, Exchange, ExchangeError, FabricExchange, Job, JobBuilder, Limits};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use std::process::exit;
use std::thread;
use std::time::Duration;

fn as_it_is(job: JobBuilder) -> JobBuilder {
    job
}

fn with_defaults(job: JobBuilder) -> JobBuilder {
    job.limits(Limits::default())
}

#[test]
fn a_message_of_each_path_arrives_though_nothing_was_connected() {
    with_process(
        as_it_is,
        |job, _| {
            (0..4).for_each(|rank| job.send(rank, &pattern(1, LENGTHS[rank])).unwrap());
            exit(0);
        },
        |jobs: [Job; 4], peer| {
            peer.finish();
            at_once(&jobs, |job| {
                same_bytes(&job.recv_from(4).unwrap(), &pattern(1, LENGTHS[job.rank()]));
                assert_fails!(job.recv_from(4), Error::Peer { rank: 4, .. });
            });
        },
    );
}

#[test]
fn the_end_of_a_coalesced_stream_arrives() {
    with_process_set(
        [with_defaults; 2],
        |job, _| {
            (0..50_001_u32).for_each(|number| job.send(0, &number.to_le_bytes()).unwrap());
            exit(0);
        },
        |[job], peer| {
            (0..50_001_u32).for_each(|at| assert_eq!(*job.recv().unwrap(), at.to_le_bytes()));
            peer.finish();
        },
    );
}

#[test]
fn a_thread_that_goes_on_sending_neither_delays_it_nor_leaves_a_gap() {
    with_process(
        as_it_is,
        |job, line| {
            thread::scope(|scope| {
                scope.spawn(|| {
                    for &length in LENGTHS.iter().cycle() {
                        job.send(0, &vec![0; length]).unwrap();
                    }
                });
                line.meet();
                job.send(0, b"last").unwrap();
                exit(0);
            })
        },
        |[job], mut peer| {
            (0..20).for_each(|_| drop(job.recv().unwrap()));
            peer.meet();
            let rest = std::iter::from_fn(|| job.recv().ok());
            assert_eq!(rest.filter(|message| **message == *b"last").count(), 1);
            peer.finish();
        },
    );
}

#[test]
fn a_rank_that_has_died_does_not_keep_it_from_the_others() {
    with_process(
        as_it_is,
        |job, line| {
            job.send(0, b"").and_then(|()| job.endpoint(0)?.flush()).unwrap();
            line.meet();
            line.meet();
            (0..3).for_each(|rank| _ = job.send(rank, &[1; 3000]));
            exit(0);
        },
        |[connected, stranger, survivor], mut peer| {
            peer.meet();
            let dies = move || {
                let _jobs = [connected, stranger];
                std::panic::resume_unwind(Box::new(()))
            };
            thread::spawn(dies).join().unwrap_err();
            peer.meet();
            peer.finish();
            assert_eq!(*survivor.recv().unwrap(), [1; 3000]);
        },
    );
}

#[test]
fn a_message_that_never_gets_through_delays_it_only_for_the_timeout() {
    with_process_set(
        [as_it_is, |job| job.connect_timeout(Duration::from_secs(2))],
        |job, _| {
            job.send(0, b"first").and_then(|()| job.endpoint(0)?.flush()).unwrap();
            job.devices()[0].inject(&"on=any delay=600s".parse().unwrap()).unwrap();
            job.send(0, b"held").unwrap();
            exit(0);
        },
        |[job], peer| {
            peer.finish();
            assert_eq!(&*job.recv().unwrap(), b"first");
            assert_fails!(job.recv(), Error::Peer { rank: 1, .. });
        },
    );
}

#[test]
fn ranks_in_the_same_process_do_not_delay_it() {
    with_process(
        as_it_is,
        |_, _| {
            let fabric = Fabric::from_env().unwrap();
            let jobs = at_once(0..6, |rank| {
                let exchange = FabricExchange::new(&fabric, "threads", rank, 6);
                Job::builder().fabric(&fabric).exchange(exchange).devices(1).join().unwrap()
            });
            // The exit hooks of ranks that joined after the sender run first, and those ranks must
            // still answer it.
            jobs[3].devices()[0].inject(&"on=any delay=10ms".parse().unwrap()).unwrap();
            (0..6).for_each(|rank| jobs[3].send(rank, b"").unwrap());
            exit(0);
        },
        |[_job], peer| peer.finish(),
    );
}

#[test]
#[allow(unsafe_code)]
fn a_fork_child_that_exits_leaves_its_parents_job_alone() {
    with_process(
        as_it_is,
        |job, _| {
            job.send(0, b"before").unwrap();
            // SAFETY: the child only exits, and no handler waits for a lock that it has inherited.
            match unsafe { fork() }.unwrap() {
                ForkResult::Child => exit(0),
                ForkResult::Parent { child } => {
                    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
                }
            }
            job.send(0, b"after").unwrap();
            exit(0);
        },
        |[job], peer| {
            peer.finish();
            let all = std::iter::from_fn(|| Some(job.recv().ok()?.into_vec()));
            assert_eq!(Vec::from_iter(all), [&b"before"[..], b"after"]);
        },
    );
}

/// Exits at its first fetch, which a send makes under the job's lock.
struct Exiting(FabricExchange);

impl Exchange for Exiting {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn publish(&self, records: &[u8]) -> Result<(), ExchangeError> {
        self.0.publish(records)
    }

    fn fetch(&self, _: usize) -> Result<Vec<u8>, ExchangeError> {
        exit(0)
    }
}

#[test]
fn an_exit_from_inside_a_call_ends() {
    fn exiting(job: JobBuilder) -> JobBuilder {
        job.exchange(Exiting(FabricExchange::new(&Fabric::from_env().unwrap(), "test", 1, 2)))
    }
    with_process_set(
        [as_it_is, exiting],
        |job, _| panic!("{:?} has returned", job.send(0, b"")),
        |[job], peer| {
            peer.finish();
            assert_fails!(job.recv(), Error::Alone);
        },
    );
}
