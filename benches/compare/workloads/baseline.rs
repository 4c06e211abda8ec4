//! This binary against an earlier one, in many short pairs of runs.
//!
//! The two runs of a pair follow each other, so they meet the machine at nearly the same speed, and
//! the ratios of the pairs show a difference that is far smaller than the machine's drift.

use super::echo::Echo;
use super::fill::fill;
use super::list::{self, Filter};
use super::{CLIENTS, echo, fan_out, get, idle, stored, stream};
use crate::bench::{Bench, Case};
use crate::options::Scale;
use crate::programs::{self, Programs};
use crate::report::Bound;
use crate::sample::{Sample, percentile};
use crate::server::{Server, Store};
use crate::side::Side;
use crate::{Result, postgres};

/// Holds the path of the earlier binary.
const VARIABLE: &str = "A2AD_BENCH_BASELINE";

/// What is compared, as a figure of which more is worse.
type Cost = fn(&Sample) -> f64;

const TIME: Cost = |sample| 1.0 / sample.rate;
const MEDIAN: Cost = |sample| sample.p50;

pub(super) async fn run(bench: &Bench) -> Result<()> {
    let Some(earlier) = programs::binary(VARIABLE)? else {
        let why = format!("needs its path in `{VARIABLE}`");
        bench.report.borrow_mut().skip("An earlier binary", &why);
        return Ok(());
    };
    let (rounds, window) = (bench.scale.rounds * 3, bench.scale.window / 3);
    let scale = Scale { rounds, window, ..bench.scale.clone() };
    let [new, old] = [bench.programs.a2ad.clone(), earlier]
        .map(|a2ad| Bench::new(scale.clone(), Programs { a2ad, ..bench.programs.clone() }));
    let both = [&new, &old];
    println!(
        "\n### Against an earlier binary\n\nEach figure is ours over the earlier one's, so less is better. \
         It is the median of {rounds} pairs of runs of {window:?}, with the middle half of the pairs beside it.\n\n\
         | Work | Cost | Middle half | Server CPU |\n|---|--:|--:|--:|"
    );
    let pair =
        async |work: &str, cost: Cost, cases| compare(bench, rounds, work, cost, cases).await;

    let sqlite = Side::SQLITE;
    for (side, store) in [(sqlite, "SQLite"), (Side::POSTGRES, "PostgreSQL")] {
        if side == Side::POSTGRES && postgres::server().is_none() {
            continue;
        }
        let cases = both.map(|it| echo::case(it, side, CLIENTS));
        pair(&format!("Echo, 64 clients, {store}"), TIME, cases).await?;
        let cases = both.map(|it| echo::case(it, side, 1));
        pair(&format!("Echo, 1 client, {store}"), MEDIAN, cases).await?;
        let cases = both.map(|it| stream::case(it, side, scale.long_stream));
        pair(&format!("One stream, {store}"), TIME, cases).await?;
    }
    pair("Echo over REST", TIME, both.map(|it| echo::http_case(it, Echo::Rest))).await?;
    pair("Echo over JSON-RPC", TIME, both.map(|it| echo::http_case(it, Echo::JsonRpc))).await?;
    pair("GetTask", TIME, both.map(|it| Case::new(sqlite, move || get::measure(it, sqlite))))
        .await?;
    let cases = both.map(|it| Case::new(sqlite, move || fan_out::measure(it, sqlite)));
    pair("CPU for 1,000 subscribers", |sample| sample.cpu, cases).await?;
    let cases = both.map(|it| Case::new(sqlite, move || idle::measure(it, sqlite)));
    pair("Memory of an idle subscription", |sample| sample.memory, cases).await?;

    for (side, store) in [(sqlite, "SQLite"), (Side::POSTGRES, "PostgreSQL")] {
        if side == Side::POSTGRES && postgres::server().is_none() {
            continue;
        }
        let filled =
            [fill(&new, side, scale.few_tasks).await?, fill(&old, side, scale.few_tasks).await?];
        for filter in Filter::ALL {
            let cases = [0, 1].map(|it| list::case(both[it], &filled[it], filter));
            let work = filter.heading(&format!("ListTasks on {store}")).title;
            compare(bench, rounds, &work, MEDIAN, cases).await?;
        }
    }

    let stores = [Store::empty(sqlite)?, Store::empty(sqlite)?];
    for (bench, store) in both.iter().zip(&stores) {
        Server::start(&bench.programs, store.clone(), &[]).await?.stop().await?;
    }
    let cases = [0, 1].map(|it| (both[it], &stores[it]));
    let cases = cases.map(|(it, store)| Case::new(sqlite, move || stored::restarts(it, store, 0)));
    compare(bench, rounds, "Restart", MEDIAN, cases).await
}

async fn compare(
    bench: &Bench,
    pairs: usize,
    work: &str,
    cost: Cost,
    [new, old]: [Case<'_>; 2],
) -> Result<()> {
    let (mut costs, mut cpus) = (Vec::new(), Vec::new());
    for pair in 0..pairs {
        let (new, old) = if pair % 2 == 0 {
            (new.measure().await?, old.measure().await?)
        } else {
            let old = old.measure().await?;
            (new.measure().await?, old)
        };
        costs.push(cost(&new) / cost(&old));
        cpus.push(new.cpu / old.cpu);
    }
    let [low, median, high] = [25, 50, 75].map(|it| percentile(&mut costs, it).unwrap_or(f64::NAN));
    let cpu = percentile(&mut cpus, 50).unwrap_or(f64::NAN);
    println!("| {work} | {median:.2} | {low:.2} to {high:.2} | {cpu:.2} |");
    bench.judge(work, "cost ÷ the earlier binary's", Some(median), Bound::AtMost(1.1));
    Ok(())
}
