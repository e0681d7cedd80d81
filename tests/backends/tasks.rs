//! Awaiting completions and connections in tokio.

use crate::backend::*;
use crate::connections::{any_port, listen, pair};
use crate::support::*;
use bnxt_re::*;
use std::collections::BTreeSet;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// Runs a test on a runtime of each kind.
fn on_each_runtime(test: impl AsyncFn(&Net) -> Result<()>) {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let (runtime, net) = (builder.worker_threads(3).enable_all().build().unwrap(), net());
        let outcome = runtime.block_on(async { timeout(PATIENCE * 3, test(&net)).await });
        outcome.expect("a task was never woken").unwrap();
    }
}

fn async_pair(near: QpBuilder, far: QpBuilder) -> Result<(AsyncQueuePair, AsyncQueuePair)> {
    let (near, far) = join(near, far);
    Ok((AsyncQueuePair::new(near)?, AsyncQueuePair::new(far)?))
}

/// Polls a future up to this many times, and lets other tasks and threads run in between.
async fn poll_times<F: Future>(times: usize, mut future: Pin<&mut F>) -> Option<F::Output> {
    for _ in 0..times {
        let polled = std::future::poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await;
        if let Poll::Ready(output) = polled {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}

/// Starts a future again and again, dropping it at a later point each time, until one finishes.
async fn with_restarts<T>(mut start: impl AsyncFnMut() -> T) -> T {
    for times in (1..8).cycle() {
        if let Some(output) = poll_times(times, pin!(start())).await {
            return output;
        }
    }
    unreachable!()
}

#[test]
fn each_task_gets_the_completion_of_its_own_request() {
    on_each_runtime(async |net| {
        let region = net.far.register((0..24).collect(), Access::REMOTE_READ)?;
        // Two QPs share a CQ, and each has more tasks than room.
        let shared = net.near.qp().depth(4, 1).cq(&net.near.device().create_cq(256)?);
        let pairs = [async_pair(shared.clone(), net.far.qp())?, async_pair(shared, net.far.qp())?];
        let mut tasks = JoinSet::new();
        for task in 0..24_u8 {
            let qp = pairs[usize::from(task % 2)].0.clone();
            let (mut buffer, from) = (net.near.buffer(1)?, region.remote().at(task.into()));
            tasks.spawn(async move {
                for id in 0..10 {
                    buffer[0] = !task;
                    let request = Request::read(buffer, from).id(id).unsignalled();
                    let read = qp.reserve().await?.post_send(request)?.await?.ok()?;
                    assert_eq!((read.id(), read.qp(), read.data()), (id, qp.number(), &[task][..]));
                    buffer = read.into_buffer().unwrap();
                }
                Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect()
    });
}

#[test]
fn every_task_that_waits_on_a_cq_is_woken() {
    on_each_runtime(async |net| {
        let (mut sender, mut receiver) = net.pair();
        let cq = AsyncCompletionQueue::new(receiver.recv_cq())?;
        for _ in 0..3 {
            // A future that nobody polls any more must not stall the rest.
            let mut neglected = pin!(cq.next());
            assert!(poll_times(3, neglected.as_mut()).await.is_none());
            let next = |cq: AsyncCompletionQueue| async move { cq.next().await.unwrap().id() };
            let tasks: JoinSet<_> = (0..8).map(|_| next(cq.clone())).collect();
            (0..8).for_each(|id| receive(&mut receiver, id, 8));
            sleep(QUIET).await;
            // On one thread, a single event stands for all eight.
            (0..8).for_each(|_| drop(run(&mut sender, Request::send(()))));
            assert_eq!(BTreeSet::from_iter(tasks.join_all().await), (0..8).collect());
        }
        Ok(())
    });
}

#[test]
fn a_busy_cq_does_not_starve_other_tasks() {
    let (net, runtime) = (net(), Builder::new_current_thread().enable_all().build().unwrap());
    let (mut qp, _peer) = pair(&net);
    // After this each receive is flushed, so the CQ is never empty when the task looks.
    qp.connection().unwrap().disconnect().unwrap();
    (0..100).for_each(|id| receive(&mut qp, id, 8));
    runtime.block_on(async {
        let (cq, turns) =
            (AsyncCompletionQueue::new(qp.recv_cq()).unwrap(), Arc::<AtomicU32>::default());
        let counted = turns.clone();
        tokio::spawn(async move {
            loop {
                sleep(Duration::from_millis(1)).await;
                counted.fetch_add(1, Relaxed);
            }
        });
        let start = std::time::Instant::now();
        while turns.load(Relaxed) < 10 {
            assert!(start.elapsed() < PATIENCE, "the other task has not run");
            let flushed = timeout(PATIENCE, cq.next()).await.unwrap().unwrap();
            qp.post_recv(0, flushed.into_buffers()).unwrap();
        }
    });
}

#[test]
fn a_dropped_future_loses_no_message() {
    on_each_runtime(async |net| {
        let ((mut first, plain), (mut second, wrapped)) = (net.pair(), net.pair());
        let (cq, mut plain) = (AsyncCompletionQueue::new(plain.recv_cq())?, plain);
        let wrapped = AsyncQueuePair::new(wrapped)?;
        for id in 0..40 {
            plain.post_recv(id, net.far.buffer(1)?)?;
            wrapped.post_recv(id, net.far.buffer(1)?)?;
        }
        let sending = std::thread::spawn(move || {
            for byte in 0..40 {
                for qp in [&mut first, &mut second] {
                    std::thread::sleep(Duration::from_micros(u64::from(byte) * 10));
                    run(qp, Request::send(&[byte]));
                }
            }
        });
        for byte in 0..40 {
            assert_eq!(with_restarts(async || cq.next().await).await?.data(), [byte]);
            assert_eq!(with_restarts(async || wrapped.recv().await).await?.data(), [byte]);
        }
        sending.join().unwrap();
        Ok(())
    });
}

#[test]
fn a_dropped_send_gives_back_its_buffer_and_its_room() {
    on_each_runtime(async |net| {
        let (near, _far) = async_pair(net.near.qp().depth(2, 1), net.far.qp())?;
        let (region, mut back) = (net.far.region(1, Access::REMOTE_WRITE)?, Vec::new());
        for id in 0..40 {
            let buffer = net.near.buffer_from(&[id])?;
            drop(with_restarts(async || near.reserve().await).await?);
            let request = Request::write(buffer, region.remote()).id(id.into());
            let write = near.reserve().await?.post_send(request)?;
            back.extend(poll_times(usize::from(id % 5), pin!(write)).await.transpose()?);
        }
        near.reserve().await?.post_send(Request::write((), region.remote()))?.await?.ok()?;
        let abandoned = near.take_abandoned()?;
        assert!(abandoned.len() >= 8);
        let all =
            back.into_iter().chain(abandoned).map(|it| (it.id(), gathered(it.into_buffers())));
        assert_eq!(BTreeSet::from_iter(all), (0..40).map(|id| (id.into(), vec![id])).collect());
        Ok(())
    });
}

#[test]
fn a_full_send_queue_refuses_a_post_and_delays_a_reservation() {
    on_each_runtime(async |net| {
        let (near, far) = async_pair(net.near.qp().depth(1, 1), net.far.qp())?;
        // These wait for receives.
        let mut sends = Vec::new();
        let refused = loop {
            match near.post_send(Request::send(net.near.buffer_from(b"kept")?)) {
                Ok(send) => sends.push(send),
                Err(refused) => break refused,
            }
        };
        assert!(matches!(refused.error, Error::SendQueueFull { .. }) && *refused.data == *b"kept");
        assert!(timeout(QUIET, near.reserve()).await.is_err());
        far.post_recv(0, net.far.buffer(4)?)?;
        near.reserve().await.map(drop)
    });
}

#[test]
fn tasks_connect_and_see_the_disconnection() {
    on_each_runtime(async |net| {
        let (listener, mut client) = (listen(&net.far), net.near.qp().rc()?);
        let mut server = net.far.qp().rc()?;
        receive(&mut server, 7, 8);
        let address = listener.local_addr().to_string();
        let connecting =
            tokio::spawn(async move { client.connect_to_async(address).await.map(|_| client) });
        let connection = listener.request_async().await?.accept(&mut server)?;
        connection.established().await?;

        let (client, server) = (connecting.await.unwrap()?, AsyncQueuePair::new(server)?);
        let watch = |it: Connection| async move { it.disconnected().await };
        let watchers: JoinSet<_> = (0..3).map(|_| watch(connection.clone())).collect();
        // With no receive at the client, only the flush completes this.
        let send = server.post_send(Request::send(b"unheard"))?;
        assert!(timeout(QUIET, connection.disconnected()).await.is_err());
        client.connection().unwrap().disconnect()?;
        assert_eq!(server.recv().await?.status(), Status::Flushed);
        assert_ne!(send.await?.status(), Status::Success);
        watchers.join_all().await.into_iter().collect()
    });
}

#[test]
fn a_dropped_accept_loses_no_connection() {
    on_each_runtime(async |net| {
        let (listener, builder) = (listen(&net.far), net.far.qp());
        for takes_requests in [false, true] {
            let (address, mut clients) = (listener.local_addr(), JoinSet::new());
            for _ in 0..4 {
                let mut qp = net.near.qp().rc()?;
                clients.spawn(async move { qp.connect_to_async(address).await.map(|_| qp) });
            }
            let mut servers = Vec::new();
            for _ in 0..4 {
                servers.push(if takes_requests {
                    let mut qp = builder.rc()?;
                    with_restarts(async || listener.request_async().await)
                        .await?
                        .accept(&mut qp)?;
                    qp
                } else {
                    with_restarts(async || listener.accept_async(&builder).await).await?.0
                });
            }
            let clients = clients.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
            let made = clients.iter().map(|qp| qp.connection().unwrap().local_addr());
            let accepted = servers.iter().map(|qp| qp.connection().unwrap().peer_addr());
            assert_eq!(BTreeSet::from_iter(made), BTreeSet::from_iter(accepted));
        }
        Ok(())
    });
}

#[test]
fn a_dropped_connect_leaves_the_qp_and_its_receives() {
    on_each_runtime(async |net| {
        let (listener, mut client) = (listen(&net.far), net.near.qp().rc()?);
        let address = listener.local_addr();
        receive(&mut client, 3, 8);
        // It is dropped once the server has accepted, and then at each earlier point.
        let mut connecting = Box::pin(client.connect_to_async(address));
        assert!(poll_times(1, pin!(&mut connecting)).await.is_none());
        let mut server = net.far.qp().rc()?;
        let accepted = listener.request_async().await?.accept(&mut server)?;
        sleep(QUIET).await;
        drop(connecting);
        says(accepted.established().await.unwrap_err(), "given up");
        for times in 1..5 {
            assert!(poll_times(times, pin!(client.connect_to_async(address))).await.is_none());
        }

        let builder = net.far.qp();
        let (made, (mut server, accepted)) =
            tokio::try_join!(client.connect_to_async(address), listener.accept_async(&builder))?;
        assert_eq!(made.local_addr(), accepted.peer_addr());
        run(&mut server, Request::send(b"at last"));
        assert_eq!(completes(client.recv_cq(), 3, Status::Success).data(), b"at last");
        Ok(())
    });
}

#[test]
fn a_silent_client_holds_up_no_other_and_times_out() {
    on_each_runtime(async |net| {
        let settings = Connection::builder().timeout(Duration::from_secs(1));
        let (patient, brief) =
            (listen(&net.far), settings.bind(net.far.device(), any_port(&net.far))?);
        let [mut first, mut second, mut lively] = [(); 3].map(|()| net.near.qp().rc().unwrap());
        // A future that is polled only once sends its request, and never confirms.
        let mut silent = pin!(first.connect_to_async(patient.local_addr()));
        assert!(poll_times(1, silent.as_mut()).await.is_none());
        let builder = net.far.qp();
        assert!(timeout(QUIET * 5, patient.accept_async(&builder)).await.is_err());
        let (made, (_qp, accepted)) = tokio::try_join!(
            lively.connect_to_async(patient.local_addr()),
            patient.accept_async(&builder)
        )?;
        assert_eq!(made.local_addr(), accepted.peer_addr());
        let (made, (_qp, accepted)) = tokio::try_join!(silent, patient.accept_async(&builder))?;
        assert_eq!(made.local_addr(), accepted.peer_addr());

        let mut silent = pin!(second.connect_to_async(brief.local_addr()));
        assert!(poll_times(1, silent.as_mut()).await.is_none());
        let mut server = builder.rc()?;
        let accepted = brief.request_async().await?.accept(&mut server)?;
        says(accepted.established().await.unwrap_err(), "did not answer in time");
        assert_eq!(server.state()?, QpState::Error);
        Ok(())
    });
}

#[test]
fn a_message_wakes_only_the_task_that_wants_it() {
    on_each_runtime(async |net| {
        let shared = net.far.qp().depth(1, 1).cq(&net.far.device().create_cq(64)?);
        let (idle_polls, mut idle, mut peers) =
            (Arc::new(AtomicU32::new(0)), JoinSet::new(), Vec::new());
        for _ in 0..8 {
            let ((peer, qp), polls) =
                (async_pair(net.near.qp(), shared.clone())?, idle_polls.clone());
            let mut receiving = Box::pin(async move { qp.recv().await });
            idle.spawn(std::future::poll_fn(move |cx| {
                polls.fetch_add(1, Relaxed);
                receiving.as_mut().poll(cx)
            }));
            peers.push(peer);
        }
        let (sender, receiver) = async_pair(net.near.qp(), shared)?;
        for _ in 0..20 {
            receiver.post_recv(0, ())?;
            let sending = async {
                sleep(Duration::from_millis(1)).await;
                sender.post_send(Request::send(()))?.await
            };
            tokio::try_join!(receiver.recv(), sending)?.0.ok()?;
        }
        assert_eq!(idle_polls.load(Relaxed), 8);
        Ok(())
    });
}

#[test]
fn a_reset_takes_back_the_completions_that_another_task_has_polled() {
    on_each_runtime(async |net| {
        let shared = net.far.qp().cq(&net.far.device().create_cq(1024)?);
        let (mut first, mut reused) = join(net.near.qp(), shared.clone());
        let (other, poller) = async_pair(net.near.qp(), shared)?;
        receive(&mut reused, 1, 3);
        run(&mut first, Request::send(b"old"));
        poller.post_recv(0, ())?;
        other.post_send(Request::send(()))?.await?.ok()?;
        poller.recv().await?.ok()?;
        assert_eq!(gathered(move_to(&mut reused, QpState::Reset)), b"old");

        let mut second = net.near.qp().rc()?;
        second.connect(reused.endpoint())?;
        reused.connect(second.endpoint())?;
        receive(&mut reused, 2, 3);
        let reused = AsyncQueuePair::new(reused)?;
        run(&mut second, Request::send(b"new"));
        assert_eq!(reused.recv().await?.data(), b"new");
        Ok(())
    });
}

#[test]
fn destroying_a_qp_returns_the_shared_receives_that_no_task_has_taken() {
    on_each_runtime(async |net| {
        let srq = net.far.srq(4, 1)?;
        let (sender, receiver) = async_pair(net.near.qp(), net.far.qp().srq(&srq))?;
        for byte in 0..3 {
            srq.post_recv(0, net.far.buffer(1)?)?;
            sender.post_send(Request::send(&[byte]))?.await?.ok()?;
            if byte == 1 {
                // This leaves two in the mailbox, and the third stays in the CQ.
                receiver.take_abandoned()?;
            }
        }
        assert!(receiver.clone().destroy().is_none());
        assert_eq!(gathered(receiver.destroy().unwrap()), [0, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_wait_fails_once_the_runtime_of_its_cq_has_gone() {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let cq = net().near.device().create_cq(1).unwrap();
    let cq = runtime().block_on(async { AsyncCompletionQueue::new(&cq) }).unwrap();
    says(runtime().block_on(cq.next()).unwrap_err(), "has shut down");
}

#[test]
fn registering_outside_a_runtime_is_an_error() {
    let cq = net().near.device().create_cq(1).unwrap();
    says(AsyncCompletionQueue::new(&cq).unwrap_err(), "Tokio 1.x runtime");
}
