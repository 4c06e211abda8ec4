//! Reading spans of a task's log.

use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

on_each_back_end! {
    a_span_gives_its_rows_in_order_with_or_without_artifacts,
    a_read_is_cut_by_size_but_always_gives_a_row,
    cut_reads_of_many_small_rows_miss_nothing,
    a_log_reads_the_same_whatever_the_size_of_its_first_row,
    rows_read_back_the_same_however_well_they_pack,
    only_the_whole_id_finds_a_task,
}

/// A task with a row for each sequence number, `only_chunks` flag and body.
fn logged(rows: impl IntoIterator<Item = (i64, bool, Vec<u8>)>) -> Write {
    let rows =
        rows.into_iter().map(|(seq, only_chunks, body)| Row { seq, only_chunks, body }).collect();
    Write { rows, ..create(Completed, 1) }
}

async fn a_span_gives_its_rows_in_order_with_or_without_artifacts(site: Site) {
    let store = site.open().await;
    let rows = [(2, false), (5, true), (6, false), (9, true), (10, true), (11, false)];
    let write = logged(rows.map(|(seq, only_chunks)| (seq, only_chunks, seq.to_string().into())));
    let task = store.put_all([write, create(Completed, 1)]).await[0].id;
    for short in [false, true] {
        for (after, until, with_artifacts, expected) in [
            (0, 11, true, "2 5 6 9 10 11"),
            (0, 11, false, "2 6 11"),
            (2, 9, true, "5 6 9"),
            (4, 8, true, "5 6"),
            (6, 10, false, ""),
            (11, 99, true, ""),
        ] {
            let range = LogRange { task, after, until, with_artifacts, short };
            assert_eq!(store.texts(range).await.join(" "), expected, "{after}..={until}");
        }
        assert!(store.texts(LogRange { short, ..whole(Uuid::now_v7()) }).await.is_empty());
    }
}

async fn a_log_reads_the_same_whatever_the_size_of_its_first_row(site: Site) {
    let store = site.open().await;
    for size in [1, 3000, 3100, 9000] {
        // Random, so that packing leaves it as large.
        let first = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), size);
        let write = logged([(3, false, first.clone().into())]).with(|it| it.head.at.seq = 3);
        let head = store.put(write).await;
        let task = store.put(advance(&head, Completed)).await.id;
        for (after, until, expected) in [
            (0, 2, &[][..]),
            (0, 3, &[&*first]),
            (2, 4, &[&first, "4"]),
            (3, 3, &[]),
            (3, 4, &["4"]),
        ] {
            assert_eq!(store.texts(LogRange { after, until, ..whole(task) }).await, expected);
        }
    }
}

async fn rows_read_back_the_same_however_well_they_pack(site: Site) {
    let store = site.open().await;
    let mut random = StdRng::seed_from_u64(1);
    for size in [0, 1, 3000, 3100, 70_000] {
        for highest in [0, 3, u8::MAX] {
            let body: Vec<_> = (0..size).map(|_| random.random_range(0..=highest)).collect();
            let rows = [1, 2].map(|seq| (seq, false, body.clone()));
            let task = store.put(logged(rows)).await.id;
            assert_eq!(store.read(whole(task)).await.unwrap().bodies, [&*body, &*body]);
        }
    }
}

#[tokio::test]
async fn sqlite_packs_a_burst_of_chunks() {
    let site = Site::sqlite();
    let burst = (0..100_000).flat_map(|n| format!("one artifact's id, then {n}").into_bytes());
    let burst: Vec<_> = burst.collect();
    let store = site.open().await;
    store.put(logged([(1, true, burst.clone())])).await;
    let file = rusqlite::Connection::open(site.url.trim_start_matches("sqlite:")).unwrap();
    let stored: u32 =
        file.query_row("SELECT length(body) FROM events", [], |row| row.get(0)).unwrap();
    assert!((stored as usize) < burst.len() / 3, "{stored} of {}", burst.len());
}

async fn only_the_whole_id_finds_a_task(site: Site) {
    let store = site.open().await;
    let task = store.put(create(Completed, 1)).await.id;
    for bit in 0..128 {
        let near = Uuid::from_u128(task.as_u128() ^ (1 << bit));
        assert_eq!(store.head(near).await.unwrap(), None);
        assert!(store.head_and_short_log(near).await.unwrap().is_none());
        assert!(store.texts(whole(near)).await.is_empty());
    }
}

async fn a_read_is_cut_by_size_but_always_gives_a_row(site: Site) {
    let store = site.open().await;
    let half = READ_BYTES / 2;
    let rows = [(1, false, half), (2, true, half), (3, true, 3 * READ_BYTES), (4, false, 7)];
    let task = store
        .put(logged(rows.map(|(seq, only_chunks, size)| (seq, only_chunks, vec![0; size]))))
        .await
        .id;
    for (after, with_artifacts, sizes, cut) in [
        (0, true, vec![half, half], true),
        (2, true, vec![3 * READ_BYTES], true),
        (3, true, vec![7], false),
        (0, false, vec![half, 7], false),
    ] {
        let rows = store.read(LogRange { after, with_artifacts, ..whole(task) }).await.unwrap();
        assert_eq!((rows.bodies.iter().map(Vec::len).collect::<Vec<_>>(), rows.cut), (sizes, cut));
    }
}

async fn cut_reads_of_many_small_rows_miss_nothing(site: Site) {
    let store = site.open().await;
    let rows = (1..=2500_i64).map(|seq| (seq, seq % 7 != 0, seq.to_be_bytes().into()));
    let mut range = whole(store.put(logged(rows)).await.id);
    let mut seen = Vec::new();
    loop {
        let Rows { bodies, cut } = store.read(range).await.unwrap();
        seen.extend(bodies.into_iter().map(|body| i64::from_be_bytes(body.try_into().unwrap())));
        range.after = *seen.last().unwrap();
        if !cut {
            break;
        }
    }
    assert_eq!(seen, Vec::from_iter(1..=2500));
}

#[cfg(feature = "postgres")]
#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn reading_ahead_gives_small_logs_whole_and_nothing_of_large_ones() {
    let store = Site::postgres().await.open().await;
    // Every log ends with a row that is newer than its head.
    let task = |artifact_rows: i64, size: usize| {
        let artifacts = (2..2 + artifact_rows).map(|seq| (seq, true, vec![seq as u8; size]));
        let plain =
            [1, artifact_rows + 2, artifact_rows + 3].map(|seq| (seq, false, vec![seq as u8]));
        logged(artifacts.chain(plain)).with(|it| it.head.at.seq = artifact_rows + 2)
    };
    let heads = store.put_all([task(2, 10), task(200, 1), task(1, READ_BYTES)]).await;
    for (with_artifacts, small) in [(false, &heads[..]), (true, &heads[..1])] {
        let logs = store.read_ahead(&heads, with_artifacts).await.unwrap();
        assert_eq!(logs.len(), small.len());
        for head in small {
            let range = LogRange { until: head.at.seq, with_artifacts, ..whole(head.id) };
            assert_eq!(logs[&head.id].bodies, store.read(range).await.unwrap().bodies);
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run under scripts/with-postgres"]
async fn a_read_of_many_logs_keeps_their_places_and_stops_at_its_size() {
    let store = Site::postgres().await.open().await;
    let log =
        |sizes: [usize; 2]| logged([(1, false, vec![0; sizes[0]]), (2, true, vec![0; sizes[1]])]);
    let small = whole(store.put(log([1, 2])).await.id);
    let large = whole(store.put(log([READ_BYTES, 3])).await.id);
    let almost = whole(store.put(log([READ_BYTES - 2, 1])).await.id);
    let gone = whole(Uuid::max());
    for (ranges, expected) in [
        (vec![gone], vec![vec![]]),
        (vec![almost, small, small], vec![vec![READ_BYTES - 2, 1], vec![1, 2]]),
        (
            vec![small, gone, LogRange { after: 1, ..large }, gone],
            vec![vec![1, 2], vec![], vec![3], vec![]],
        ),
        (vec![LogRange { until: 1, ..small }, large, small], vec![vec![1], vec![READ_BYTES]]),
    ] {
        let logs = store.shared().unwrap().read_many(&ranges).await.unwrap();
        let sizes = logs.iter().map(|log| Vec::from_iter(log.iter().map(Vec::len)));
        assert_eq!(Vec::from_iter(sizes), expected);
    }
}
