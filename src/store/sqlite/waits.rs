//! What a task waits for, and the counts of what its children have done.

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use uuid::Uuid;

use super::keys::key;
use super::sql::{check_against, run};
use super::{links, read};
use crate::store::*;
use crate::task::{Awaited, ChildCounts, News, WaitChange, WaitState, WokenBy};

/// Stores what a write that has won does to its own wait, to its parent's counts and to its links.
pub(super) fn put(db: &Connection, write: &Write) -> Result<()> {
    let id = write.head.id;
    let is_row_needed =
        write.wait.is_some() || !write.children.is_empty() || !write.adopted.is_empty();
    if is_row_needed {
        let sql = "INSERT INTO waits (task, working) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET working = working + ?2";
        run(db, sql, [key(id), write.children.len() as i64])?;
    }
    if let Some(change) = write.wait {
        change_wait(db, id, change)?;
    }
    for (link, child) in &write.children {
        links::put(db, id, link, &child.head)?;
        let sql = "UPDATE waits SET descendants = descendants + 1 WHERE task = ?1";
        run(db, sql, [key(link.root)])?;
    }
    for child in &write.adopted {
        adopt(db, id, child)?;
    }
    if let Some(ChildCounts { working, asking, news }) = write.change_for_parent() {
        let sql = "UPDATE waits SET working = working + ?2, asking = asking + ?3, news = news + ?4, questions = questions + ?5
                   WHERE task = (SELECT parent FROM links WHERE child = ?1)";
        run(db, sql, [key(id), working, asking, news.all, news.questions])?;
    }
    if write.head.at.state.is_terminal() && (write.base.is_some() || is_row_needed) {
        end_task(db, id)?;
    }
    Ok(())
}

/// Links a child that is stored already, and counts it as it is now.
fn adopt(db: &Connection, parent: Uuid, child: &AdoptedChild) -> Result<()> {
    links::adopt(db, parent, child)?;
    let state = read::head(db, child.id)?.map(|head| head.at.state);
    let is_settled = state.is_none_or(|it| it.is_settled());
    let is_asking = state.is_some_and(|it| it.is_interrupted());
    let sql = "UPDATE waits SET working = working + (NOT ?2), asking = asking + ?3,
                   news = news + (?2 AND ?4), questions = questions + (?3 AND ?4)
               WHERE task = ?1";
    run(db, sql, params![key(parent), is_settled, is_asking, child.is_news])?;
    run(db, "UPDATE waits SET descendants = descendants + 1 WHERE task = ?1", [key(child.root)])
        .map(drop)
}

fn change_wait(db: &Connection, task: Uuid, change: WaitChange) -> Result<usize> {
    match change {
        WaitChange::Begin { awaited, mark } => run(
            db,
            "UPDATE waits SET awaited = ?2, until = ?3, checksum = ?4, mark_news = ?5, mark_questions = ?6, woken_by = NULL
             WHERE task = ?1",
            params![
                key(task),
                awaited.children as i32,
                awaited.until,
                checksum::of_wait(task, awaited),
                mark.map(|mark| mark.all),
                mark.map(|mark| mark.questions),
            ],
        ),
        WaitChange::End { woken_by, seen } => run(
            db,
            "UPDATE waits SET awaited = NULL, until = NULL, checksum = NULL, mark_news = NULL, mark_questions = NULL,
                 woken_by = ?2, seen_news = ?3, seen_questions = ?4
             WHERE task = ?1",
            params![key(task), woken_by.number(), seen.all, seen.questions],
        ),
    }
}

fn end_task(db: &Connection, task: Uuid) -> Result<()> {
    let sql = "UPDATE waits SET awaited = NULL, until = NULL, checksum = NULL, mark_news = NULL, mark_questions = NULL
               WHERE task = ?1";
    // Most tasks have no row, and so no children either.
    if run(db, sql, [key(task)])? > 0 {
        // A retry needs to know what ended the last wait.
        run(
            db,
            "DELETE FROM waits WHERE task = ?1 AND descendants = 0 AND woken_by IS NULL",
            [key(task)],
        )?;
        links::release(db, task)?;
    }
    Ok(())
}

pub(super) fn state(db: &Connection, task: Uuid) -> Result<WaitState> {
    let mut query = db.prepare_cached("SELECT * FROM waits WHERE task = ?1")?;
    Ok(query.query_row([key(task)], |row| to_state(task, row)).optional()?.unwrap_or_default())
}

fn to_state(task: Uuid, row: &Row<'_>) -> Result<WaitState> {
    let until = row.get("until")?;
    let awaited = row.get::<_, Option<_>>("awaited")?.map(|children| Awaited { children, until });
    check_against(row.get("checksum")?, awaited.map(|it| checksum::of_wait(task, it)))?;
    let news = News { all: row.get("news")?, questions: row.get("questions")? };
    Ok(WaitState {
        awaited,
        woken_by: row.get::<_, Option<i32>>("woken_by")?.and_then(WokenBy::numbered),
        children: ChildCounts { working: row.get("working")?, asking: row.get("asking")?, news },
        seen: News { all: row.get("seen_news")?, questions: row.get("seen_questions")? },
        descendants: row.get("descendants")?,
    })
}
