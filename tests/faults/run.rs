//! One run: rounds of load and faults, a last crash of everything, and the verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use a2ad::proto::TaskState;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval};
use tokio_util::sync::CancellationToken;

use crate::checker::check;
use crate::cluster::{Agent, Cluster, Replica};
use crate::conversations::{self, Note};
use crate::deadlines;
use crate::history::{Call, End, Op, Story};
use crate::nemesis::{Nemesis, faults_per_round};
use crate::player::Player;
use crate::postgres;
use crate::steps;
use crate::ticks::{self, Ticks};
use crate::trees::{self, Census, Node};
use crate::webhooks::Webhooks;

/// About how long a round's faults take. Its tasks are spread over that time.
const ROUND: Duration = Duration::from_secs(9);
const ROUND_OF_FAILOVERS: Duration = Duration::from_secs(25);
/// Timing decides which cases a round meets, so a run that has missed one goes on for up to this many rounds.
const EXTRA_ROUNDS: usize = 8;
const PLAYERS_AT_ONCE: usize = 400;
/// With more, the calls that pile up in an outage would saturate a small machine and delay its recovery.
const PLAYERS_IN_FAILOVERS: usize = 100;
const AUDITS_AT_ONCE: usize = 64;
const READS_OF_A_MEMORY: usize = 20;

pub struct World {
    pub seed: u64,
    pub started: Instant,
    pub cluster: Cluster,
    pub webhooks: Webhooks,
}

pub fn setting<T: FromStr<Err: Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

pub async fn run(cluster: Cluster) {
    let seed = setting("FAULTS_SEED", 1);
    let per_round = faults_per_round(&cluster);
    let rounds = setting("FAULTS_COUNT", 0_usize).div_ceil(per_round).max(1);
    let tasks = setting("FAULTS_TASKS", 500_usize).div_ceil(rounds);
    let webhooks = Webhooks::start().await;
    let world = Arc::new(World { seed, started: Instant::now(), cluster, webhooks });
    let mut nemesis = Nemesis { random: SmallRng::seed_from_u64(seed), dealt: BTreeMap::new() };
    let (mut players, mut stuck) = (Vec::new(), false);
    let mut ticks = Ticks::default();
    let has_workers = world.cluster.agent.has_workers();
    if has_workers {
        // Turns may overlap until the store knows that their agent uses memory, so one comes before any fault.
        let first = Player::with_context(world.clone(), 0, Some("first".into()));
        first.play().await;
        players.push(first);
    }

    // A round's tasks must end before the next faults, which would shake a stuck task loose.
    for round in 1..=rounds + EXTRA_ROUNDS {
        let calm = CancellationToken::new();
        let faults = async {
            nemesis.round(&world.cluster).await;
            calm.cancel();
            if has_workers {
                ticks.waits.push(ticks::await_next(&world.cluster).await);
            }
        };
        let ((), played) = tokio::join!(faults, load(&world, players.len() as u64, tasks, &calm));
        stuck = played.iter().any(|it| it.story.lock().calls.iter().any(|it| it.end == End::Hung));
        stuck = stuck || !trees::settle(&world.cluster).await;
        players.extend(played);
        println!("round {round}: {} messages after {:.0?}", players.len(), world.started.elapsed());
        if stuck || (round >= rounds && has_met_every_case(&world.cluster).await) {
            break;
        }
    }
    if !stuck {
        crash_everything(&world.cluster).await;
    }
    let next_number = players.len() as u64;
    let audits = stream::iter(players).map(|player| tokio::spawn(player.audit()));
    let stories: Vec<_> =
        audits.buffer_unordered(AUDITS_AT_ONCE).map(Result::unwrap).collect().await;
    let readers =
        if stuck { Vec::new() } else { read_memories(&world, &stories, next_number).await };
    if has_workers {
        ticks.waits.push(ticks::await_next(&world.cluster).await);
        ticks.times = ticks::read(&world.cluster).await;
    }
    println!("seed {seed}, {:.0?}, faults: {:?}", world.started.elapsed(), nemesis.dealt);
    judge(&world.cluster, stories, readers, &ticks, nemesis.dealt.values().sum()).await;
}

/// Has one more turn complete in each conversation, so that its reply shows the memory.
async fn read_memories(world: &Arc<World>, stories: &[Story], first: u64) -> Vec<Story> {
    let mut unread = BTreeSet::from_iter(stories.iter().filter_map(|it| it.context.clone()));
    let mut readers = Vec::new();
    // A reader may cancel its own task, and a slow machine may cut its turn short.
    for _ in 0..READS_OF_A_MEMORY {
        let numbered = unread.clone().into_iter().zip(first + readers.len() as u64..);
        let reads = stream::iter(numbered).map(|(context, number)| async move {
            let player = Player::with_context(world.clone(), number, Some(context));
            player.play().await;
            player.audit().await
        });
        for story in reads.buffer_unordered(AUDITS_AT_ONCE).collect::<Vec<_>>().await {
            if !matches!(Note::from(&story).state, TaskState::Canceled | TaskState::Failed) {
                unread.remove(story.context.as_ref().unwrap());
            }
            readers.push(story);
        }
    }
    readers
}

/// Starts players until there are `tasks` and the faults are over, and waits for them all.
async fn load(
    world: &Arc<World>,
    first: u64,
    tasks: usize,
    calm: &CancellationToken,
) -> Vec<Player> {
    let (mut playing, mut played, mut made) = (JoinSet::new(), Vec::new(), 0);
    let (round, at_once) = match world.cluster.pair {
        Some(_) => (ROUND_OF_FAILOVERS, PLAYERS_IN_FAILOVERS),
        None => (ROUND, PLAYERS_AT_ONCE),
    };
    let mut pace = interval(round / tasks as u32);
    for number in first.. {
        if made >= tasks && calm.is_cancelled() {
            break;
        }
        if !(world.cluster.agent.has_workers() && conversations::joins_burst(number)) {
            pace.tick().await;
        }
        if playing.len() >= at_once {
            played.push(playing.join_next().await.unwrap().unwrap());
        }
        let player = Player::new(world.clone(), number);
        made += usize::from(player.makes_task());
        playing.spawn(async move {
            player.play().await;
            player
        });
    }
    played.extend(playing.join_all().await);
    played
}

async fn has_met_every_case(cluster: &Cluster) -> bool {
    let has_trees = cluster.agent == Agent::Workers;
    let nodes = if has_trees { trees::read(cluster).await.nodes } else { Vec::new() };
    let mut missed = cases(cluster, &nodes);
    missed.retain(|(_, count)| *count == 0);
    for (case, _) in &missed {
        println!("not met yet: {case}");
    }
    missed.is_empty()
}

/// The cases that this run must meet, and how often it has met each.
fn cases(cluster: &Cluster, nodes: &[Node]) -> Vec<(&'static str, usize)> {
    let mut cases = Vec::new();
    if cluster.agent == Agent::Workers {
        cases.extend(trees::cases(nodes));
    }
    if cluster.agent.has_workers() {
        cases.extend(steps::cases(cluster.journal.steps.lock().values()));
        let deadlines = cluster.journal.deadlines.lock();
        let passed = deadlines.values().filter(|it| !it.timeouts.is_empty()).count();
        cases.push(("deadlines that passed", passed));
        cases.push(("deadlines that were forestalled", deadlines.len() - passed));
    }
    cases
}

/// Whatever is read after this comes from the disk.
async fn crash_everything(cluster: &Cluster) {
    join_all(cluster.replicas.iter().map(Replica::kill)).await;
    if let Some(pair) = &cluster.pair {
        pair.primary().crash().await;
        pair.promote().await;
    } else if cluster.is_shared() {
        postgres::control("crash").await;
        postgres::control("start").await;
    }
    join_all(cluster.replicas.iter().map(Replica::start)).await;
}

async fn judge(
    cluster: &Cluster,
    mut stories: Vec<Story>,
    readers: Vec<Story>,
    ticks: &Ticks,
    faults: usize,
) {
    let conversations = conversations::gather(&stories, &readers);
    let notes = || conversations.iter().flat_map(|it| &it.notes);
    stories.extend(readers);
    for story in &mut stories {
        story.deadline = cluster.journal.deadlines.lock().get(&story.messages[0].id).cloned();
    }
    let log = cluster.log();
    let Census { nodes, roots, copies, failed_after } = trees::read(cluster).await;
    for message in stories.iter_mut().flat_map(|story| &mut story.messages) {
        message.copies = copies.get(&message.id).copied().unwrap_or_default();
        let runs = cluster.journal.runs.lock().get(&message.id).copied().unwrap_or_default();
        message.runs = cluster.agent.has_workers().then_some(runs);
        message.steps = cluster.journal.steps.lock().get(&message.id).cloned().unwrap_or_default();
        message.failed_after = failed_after.get(&message.id).copied();
    }
    let children = nodes.iter().filter(|it| it.parent.is_some()).count();
    let calls = || stories.iter().flat_map(|story| &story.calls);
    let ended = |op: fn(&Op) -> bool, end: fn(&End) -> bool| {
        calls().filter(|call| op(&call.op) && end(&call.end)).count()
    };
    let (done, refused) =
        (|end: &End| *end == End::Done, |end: &End| matches!(end, End::Refused(_)));
    let taken_over = log
        .split("taking over")
        .skip(1)
        .filter_map(|rest| rest.split_once("tasks=")?.1.split_once(' ')?.0.parse::<usize>().ok());
    let links = cluster.replicas.iter().filter_map(|replica| replica.link.as_ref());
    let tasks = stories.iter().filter(|story| story.stored.is_some()).count();
    let unknown = ended(|_| true, |end| *end == End::Unknown);
    let deliveries = stories.iter().map(|story| story.deliveries.len()).sum();
    let with = |seen: fn(&Call) -> bool| {
        stories.iter().filter(|story| story.calls.iter().any(seen)).count()
    };
    let figures = [
        ("faults", faults),
        ("tasks, with children", tasks + children),
        ("tasks that clients started", tasks),
        ("direct replies", with(|call| call.reply.is_some())),
        ("messages whose client met a fault", with(|call| call.end == End::Unknown)),
        ("repeats recognised", log.matches("a message came again").count()),
        (
            "tasks failed by a fault",
            stories.iter().flat_map(|it| &it.stored).filter(|it| it.was_cut_short).count(),
        ),
        ("calls", calls().count()),
        ("calls with an unknown outcome", unknown),
        ("streamed events", calls().map(|call| call.events.len()).sum()),
        ("webhook deliveries", deliveries),
        ("cancels that won", ended(|op| *op == Op::Cancel, done)),
        ("cancels that lost", ended(|op| *op == Op::Cancel, refused)),
        ("answers refused", ended(|op| matches!(op, Op::Answer(_)), refused)),
        ("conversations", conversations.len()),
        ("writes to a memory", notes().filter(|it| it.state == TaskState::Completed).count()),
        (
            "turns that must leave no write",
            notes().filter(|it| it.state != TaskState::Completed).count(),
        ),
        ("ticks", ticks.times.len()),
        ("tasks taken over", taken_over.sum()),
        ("workers lost", log.matches("a worker is lost").count()),
        ("database answers lost", links.map(|link| link.lost_answers()).sum()),
    ];
    let cases = cases(cluster, &nodes);
    figures.iter().chain(&cases).for_each(|(what, count)| println!("{count:>9} {what}"));

    let mut violations = BTreeMap::new();
    let mut note = |violation, case: &dyn Debug| {
        violations.entry(violation).or_insert_with(|| (0, format!("{case:?}"))).0 += 1;
    };
    for story in &stories {
        check(story).into_iter().for_each(|violation| note(violation, story));
        for how in deadlines::check(story) {
            note((2, how), story);
        }
    }
    for conversation in &conversations {
        for how in conversations::checker::check(conversation) {
            note((14, how), conversation);
        }
    }
    for violation in ticks::check(ticks) {
        note(violation, ticks);
    }
    for (how, node) in trees::checker::check(&nodes) {
        note((11, how), node);
    }
    for (how, message) in steps::checker::check(stories.iter().flat_map(|story| &story.messages)) {
        note((13, how), message);
    }
    for ((promise, how), (count, case)) in &violations {
        println!("promise {promise} is broken in {count} cases: {how}. One of them:\n{case}\n");
    }
    let panics: Vec<_> = log.lines().filter(|line| line.contains("panicked")).collect();
    if !violations.is_empty() || !panics.is_empty() {
        let path = format!("{}/faults-{}.log", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        std::fs::write(&path, &log).unwrap();
        panic!("{:?} {panics:?}; the servers' logs are in {path}", violations.keys());
    }

    assert_eq!(roots, tasks, "the store has tasks that no client was shown");
    assert!(conversations.iter().all(|it| it.memory.is_some()), "a memory was never read");
    assert!(unknown > 0 && deliveries > 0, "the faults or the webhooks never reached a client");
    assert!(cases.iter().all(|(_, count)| *count > 0), "the run missed a case: {cases:?}");
}
