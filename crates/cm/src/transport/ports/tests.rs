use super::*;
use std::sync::Barrier;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

fn instances<const N: usize>(fabric: &Fabric) -> [Ports; N] {
    std::array::from_fn(|_| Ports::open(fabric).unwrap())
}

fn claim(ip: &str, port: u16) -> Claim {
    let address = SocketAddr::new(ip.parse().unwrap(), port);
    Claim { space: PortSpace::Tcp, address, both_families: false, shared: false }
}

fn overlap(a: &Claim, b: &Claim) -> bool {
    let (a_ip, b_ip) = (a.address.ip(), b.address.ip());
    (a_ip.is_ipv4() == b_ip.is_ipv4() || a.both_families || b.both_families)
        && (a_ip == b_ip || a_ip.is_unspecified() || b_ip.is_unspecified())
}

#[test]
fn claims_conflict_as_a_comparison_of_every_pair_says() {
    const IPS: [&str; 5] = ["127.0.0.1", "127.0.0.2", "0.0.0.0", "::1", "::"];
    let (fabric, seed) = (Fabric::private().unwrap(), fastrand::u64(..));
    println!("seed {seed}");
    let (mut all, mut random) = (instances::<3>(&fabric), fastrand::Rng::with_seed(seed));
    let mut held: Vec<(usize, Claim)> = Vec::new();
    for _ in 0..20_000 {
        let old = (!held.is_empty() && random.bool())
            .then(|| held.swap_remove(random.usize(..held.len())));
        let fresh = (random.usize(..3), claim(IPS[random.usize(..IPS.len())], 9));
        let (who, mut current) = old.unwrap_or(fresh);
        let wanted = Claim { both_families: random.bool(), shared: random.bool(), ..current };
        let outcome = match (old, random.u8(..100)) {
            (None, _) => all[who].take(wanted).map(|()| current = wanted),
            (_, 0) => {
                // The number passes to a successor, or stays unused with its records in place.
                all[who] = Ports::open(&fabric).unwrap();
                held.retain(|&(holder, _)| holder != who);
                continue;
            }
            (_, 1..50) => all[who].change(&mut current, wanted),
            _ => {
                all[who].release(current);
                continue;
            }
        };
        let errors: Vec<_> = (held.iter().map(|(_, other)| other))
            .filter(|other| overlap(other, &wanted) && !(other.shared && wanted.shared))
            .map(|other| [other, &wanted].iter().any(|it| it.address.ip().is_unspecified()))
            .map(|wildcard| if wildcard { Errno::EADDRNOTAVAIL } else { Errno::EADDRINUSE })
            .collect();
        assert!(outcome.err().map_or(errors.is_empty(), |errno| errors.contains(&errno)));
        held.extend((outcome.is_ok() || old.is_some()).then_some((who, current)));
        let found = all[0].holder(PortSpace::Tcp, wanted.address).unwrap();
        let is_found = |&(holder, _): &(usize, Claim)| Some(all[holder].instance()) == found;
        assert!(held.iter().any(is_found) || held.is_empty() && found.is_none());
    }
}

#[test]
fn each_contested_port_has_one_winner() {
    const PORTS: u16 = 20_000;
    let (fabric, start) = (Fabric::private().unwrap(), &Barrier::new(3));
    let mut all = instances::<3>(&fabric);
    let mut won: Vec<u16> = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (ports, ip) in all.iter_mut().zip(["127.0.0.1", "0.0.0.0", "127.0.0.1"]) {
            let wins = move |&port: &u16| {
                port.is_multiple_of(50).then(|| start.wait());
                ports.take(claim(ip, port)).is_ok()
            };
            threads.push(scope.spawn(|| (0..PORTS).filter(wins).collect::<Vec<_>>()));
        }
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    won.sort_unstable();
    assert!(won.into_iter().eq(0..PORTS));
}

#[test]
fn look_ups_stay_short_with_many_ports_addresses_and_tokens() {
    let fabric = Fabric::private().unwrap();
    let [mut owner, mut other] = instances(&fabric);
    for index in 1..=20_000 {
        owner.take(claim("127.0.0.1", index)).unwrap();
        owner.take(claim(&format!("127.1.{}.{}", index / 256, index % 256), 9)).unwrap();
        owner.take(Claim { shared: true, ..claim("::1", 9) }).unwrap();
        owner.take_token(u64::from(index) << 18).unwrap();
    }
    assert!(owner.table.longest_chain() <= 5, "{} blocks", owner.table.longest_chain());
    for index in 1..=20_000 {
        assert_eq!(other.take(claim("127.0.0.1", index)), Err(Errno::EADDRINUSE));
        assert_eq!(other.token_holder(u64::from(index) << 18), Ok(Some(owner.instance())));
    }
}

#[test]
fn the_last_free_port_is_the_first_that_is_tried() {
    let fabric = Fabric::private().unwrap();
    let [mut owner, mut other] = instances(&fabric);
    let (wanted, indices) = (claim("127.0.0.1", 0), 32768..61000);
    let mut held: Vec<_> = EPHEMERAL.map(|_| owner.take_any(wanted, EPHEMERAL).unwrap()).collect();
    assert_eq!(other.first_unmarked(indices.clone()), None);
    assert_eq!(other.take_any(wanted, EPHEMERAL), Err(Errno::EADDRNOTAVAIL));
    other.take_any(claim("127.0.0.2", 0), EPHEMERAL).unwrap();

    let freed = held.pop().unwrap();
    owner.release(freed);
    assert_eq!(other.first_unmarked(indices.clone()), Some(freed.port()));
    assert_eq!(other.take_any(wanted, EPHEMERAL), Ok(freed));

    // A dead instance's ports are free while they are still marked, and its successor unmarks them.
    drop(owner);
    other.take_any(wanted, EPHEMERAL).unwrap();
    let successor = Ports::open(&fabric).unwrap();
    assert!(successor.first_unmarked(indices).is_some());
}

#[test]
fn a_bind_that_is_about_to_lose_does_not_stop_a_listen() {
    let fabric = Fabric::private().unwrap();
    let [mut winner, mut stopped] = instances(&fabric);
    let exclusive = claim("127.0.0.1", 9);
    let mut bound = Claim { shared: true, ..exclusive };
    winner.take(bound).unwrap();
    exclusive.held_keys().into_iter().for_each(|key| stopped.table.add(key).unwrap());
    assert_eq!(winner.change(&mut bound, exclusive), Ok(()));
}
