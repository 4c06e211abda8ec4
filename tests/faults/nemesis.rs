//! Breaks things, and mends them again.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::cluster::{Cluster, LEASE, Replica};
use crate::failover::{self, FAILOVERS};
use crate::link::Mode;
use crate::pair::Pair;
use crate::postgres;
use crate::support::eventually;
use crate::workers::Health;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Drain,
    ShortFreeze,
    LongFreeze,
    Cut,
    Stall,
    LoseAnswers,
    CrashDatabase,
    FullDisk,
    /// The disk fills up in the middle of a commit, and the server is killed before it has room.
    TornWrite,
    KillWorker,
    FreezeWorker,
    CrashPrimary,
    /// Nothing reaches the primary or leaves it, and no connection closes.
    SilencePrimary,
    /// The primary becomes read-only under its open connections.
    DemotePrimary,
    LoseStandbyThenPrimary,
}

use Fault::*;

const ON_POSTGRES: &[Fault] =
    &[Kill, Drain, ShortFreeze, LongFreeze, Cut, Stall, LoseAnswers, CrashDatabase];
const ON_SQLITE: &[Fault] = &[Kill, Kill, Kill, Drain, FullDisk, FullDisk, TornWrite, TornWrite];

/// Each round deals the whole deck, so that even the shortest run meets every fault.
fn deck(cluster: &Cluster) -> Vec<Fault> {
    let mut deck = if cluster.is_shared() { ON_POSTGRES } else { ON_SQLITE }.to_vec();
    if cluster.agent.has_workers() {
        deck.extend([KillWorker, KillWorker, FreezeWorker, FreezeWorker]);
    }
    deck
}

pub fn faults_per_round(cluster: &Cluster) -> usize {
    if cluster.pair.is_some() { FAILOVERS.len() * 2 } else { deck(cluster).len() }
}

pub struct Nemesis {
    pub random: SmallRng,
    pub dealt: BTreeMap<Fault, usize>,
}

impl Nemesis {
    pub async fn round(&mut self, cluster: &Cluster) {
        if let Some(pair) = &cluster.pair {
            return self.round_of_failovers(cluster, pair).await;
        }
        let random = &mut self.random;
        let mut deck = deck(cluster);
        deck.shuffle(random);
        let mut victims: Vec<_> = cluster.replicas.iter().collect();
        while !deck.is_empty() {
            victims.shuffle(random);
            let at_once = random.random_range(1..=victims.len());
            let strikes =
                victims[..at_once].iter().filter_map(|victim| Some((victim, deck.pop()?)));
            let strikes = strikes.map(|(victim, fault)| {
                let lacks_workers =
                    matches!(fault, KillWorker | FreezeWorker) && victim.workers.is_empty();
                let victim = if lacks_workers { &cluster.replicas[0] } else { victim };
                *self.dealt.entry(fault).or_default() += 1;
                let (delay, size) = (random.random_range(200..900), random.random());
                async move {
                    sleep(Duration::from_millis(delay)).await;
                    strike(fault, victim, size).await;
                }
            });
            join_all(strikes).await;
        }
    }

    /// Between two failovers a replica is killed, so that replicas start with either node as the primary.
    async fn round_of_failovers(&mut self, cluster: &Cluster, pair: &Pair) {
        let mut deck = FAILOVERS.to_vec();
        deck.shuffle(&mut self.random);
        for fault in deck {
            let victim = &cluster.replicas[self.random.random_range(0..cluster.replicas.len())];
            strike(Kill, victim, self.random.random()).await;
            sleep(Duration::from_millis(self.random.random_range(500..1500))).await;
            failover::strike(fault, cluster, pair, self.random.random()).await;
            [Kill, fault].into_iter().for_each(|it| *self.dealt.entry(it).or_default() += 1);
        }
    }
}

/// `size`, from 0 to 1, picks among the fault's milder and harsher forms.
async fn strike(fault: Fault, victim: &Replica, size: f64) {
    let leases = |least: f64, most: f64| sleep(LEASE.mul_f64(least + size * (most - least)));
    match fault {
        Kill | Drain => {
            if fault == Kill {
                victim.kill().await
            } else {
                victim.drain().await
            }
            leases(0.0, 0.5).await;
            victim.start().await;
        }
        ShortFreeze | LongFreeze => {
            victim.signal(Signal::STOP);
            if fault == ShortFreeze { leases(0.1, 0.9) } else { leases(1.5, 3.0) }.await;
            victim.signal(Signal::CONT);
        }
        Cut | Stall | LoseAnswers => {
            let link = victim.link.as_ref().unwrap();
            let (mode, outage) = match fault {
                Cut => (Mode::Cut, leases(0.0, 2.5)),
                // The longest outlast the 5 s that a replica waits for a statement.
                Stall => (Mode::Stalled, leases(0.3, if size > 0.8 { 7.0 } else { 3.5 })),
                _ => (Mode::LosingAnswers, leases(1.0, 2.0)),
            };
            let lost = link.lost_answers();
            link.set(mode);
            outage.await;
            if fault == LoseAnswers {
                // It may have coincided with a crash of the database.
                let enough = async || (link.lost_answers() >= lost + 4).then_some(());
                eventually("answers to lose", enough).await;
            }
            link.set(Mode::Open);
        }
        KillWorker | FreezeWorker => {
            let worker = &victim.workers[usize::from(fault == KillWorker)];
            worker.send_replace(if fault == KillWorker { Health::Dead } else { Health::Frozen });
            leases(0.3, 2.0).await;
            worker.send_replace(Health::Alive);
        }
        CrashDatabase => {
            postgres::control("crash").await;
            leases(0.0, 1.0).await;
            postgres::control("start").await;
        }
        CrashPrimary | SilencePrimary | DemotePrimary | LoseStandbyThenPrimary => {
            unreachable!("{fault:?} strikes the database, not a replica")
        }
        FullDisk => {
            victim.limit_files(Some(0));
            // After a lease the server gives up on the commit, and has to recover its own turns.
            leases(0.2, 2.5).await;
            victim.limit_files(None);
        }
        TornWrite => {
            let written = victim.path("a2ad.db-wal").metadata().unwrap().len();
            victim.limit_files(Some(written + (size * 50_000.0) as u64));
            leases(0.3, 0.6).await;
            victim.kill().await;
            victim.start().await;
        }
    }
}
