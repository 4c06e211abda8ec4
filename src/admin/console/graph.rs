//! The tasks of a context drawn from left to right, joined by their references and their children.

use maud::{Markup, html};

use super::{Visit, links, widgets};
use crate::error::Result;
use crate::proto::admin::{TaskDetails, TaskSummary};

const MOST_NODES: usize = 60;

/// In pixels: the size of a node, the distance from one to the next, and the room for focus rings.
const NODE: (usize, usize) = (300, 68);
const STEP: (usize, usize) = (384, 82);
const MARGIN: usize = 4;

struct Node {
    task: TaskSummary,
    details: TaskDetails,
    /// The earlier nodes that this one comes from, by index.
    sources: Vec<(usize, Relation)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Relation {
    Child,
    Reference,
    Retry,
}

impl Relation {
    fn word(self) -> &'static str {
        match self {
            Self::Child => "calls",
            Self::Reference => "refined",
            Self::Retry => "retried",
        }
    }
}

/// Draws `tasks`, which are in order of creation, with their parents and their descendants.
/// A task that stands alone needs no graph.
pub(super) async fn render(
    visit: &Visit<'_>,
    tasks: &[(TaskSummary, TaskDetails)],
) -> Result<Markup> {
    let (nodes, is_whole) = gather(visit, tasks).await?;
    if nodes.len() < 2 {
        return Ok(html! {});
    }
    let sources: Vec<Vec<_>> =
        nodes.iter().map(|node| node.sources.iter().map(|it| it.0).collect()).collect();
    let corner = |(column, row)| (MARGIN + column * STEP.0, MARGIN + row * STEP.1);
    let corners: Vec<_> = place(&sources).into_iter().map(corner).collect();
    let width = corners.iter().map(|it| it.0 + NODE.0 + MARGIN).max().unwrap_or_default();
    let height = corners.iter().map(|it| it.1 + NODE.1 + MARGIN).max().unwrap_or_default();
    Ok(html! {
        section id="graph" .card .graph aria-label="Graph of tasks" {
            div .scroll {
                svg width=(width) height=(height) {
                    g {
                        @for (node, to) in nodes.iter().zip(&corners) {
                            @for (source, relation) in &node.sources { (edge(corners[*source], *to, *relation)) }
                        }
                    }
                    @for (node, corner) in nodes.iter().zip(&corners) { (draw(node, *corner)) }
                }
            }
            @if !is_whole {
                p .note { "Only " (MOST_NODES) " tasks are drawn. A task's page lists its children." }
            }
        }
    })
}

/// Returns the nodes, each after its sources, and whether none had to be left out.
async fn gather(
    visit: &Visit<'_>,
    tasks: &[(TaskSummary, TaskDetails)],
) -> Result<(Vec<Node>, bool)> {
    let node = |task, details| Node { task, details, sources: Vec::new() };
    let mut nodes: Vec<_> = tasks.iter().map(|it| node(it.0.clone(), it.1.clone())).collect();
    let mut next = 0;
    let mut reads = nodes.len();
    let mut is_whole = true;
    while let Some(Node { details, .. }) = nodes.get(next) {
        let parent = Some(&details.parent_id).filter(|id| !id.is_empty());
        let relatives = parent.into_iter().chain(details.children.iter().map(|it| &it.task_id));
        let relatives: Vec<_> = relatives.take(MOST_NODES + 1).cloned().collect();
        for id in relatives {
            if nodes.iter().any(|node| node.task.id == id) {
                continue;
            }
            reads += 1;
            if reads > MOST_NODES {
                is_whole = false;
            } else if let Some(details) = visit.outline(&id).await? {
                nodes.push(node(details.summary.clone().unwrap_or_default(), details));
            }
        }
        next += 1;
    }
    nodes.sort_by_key(|Node { task, .. }| {
        (task.create_time.and_then(|time| time.to_system_time()), task.id.clone())
    });
    for index in 0..nodes.len() {
        let details = &nodes[index].details;
        let relation = |id: &String| match id {
            _ if *id == details.parent_id => Some(Relation::Child),
            _ if *id == details.retry_of => Some(Relation::Retry),
            _ => details.reference_task_ids.contains(id).then_some(Relation::Reference),
        };
        let earlier = nodes[..index].iter().enumerate();
        let sources = earlier.filter_map(|(at, it)| Some((at, relation(&it.task.id)?))).collect();
        nodes[index].sources = sources;
    }
    Ok((nodes, is_whole))
}

/// Gives each node a column and a row. A node lies just right of its rightmost source, and shares
/// that source's row if it is the first to follow it. Sources must come before their nodes.
fn place(sources: &[Vec<usize>]) -> Vec<(usize, usize)> {
    let mut places = vec![(0, 0); sources.len()];
    let mut followers = vec![Vec::new(); sources.len()];
    let mut pending = Vec::new();
    for (node, sources) in sources.iter().enumerate() {
        match sources.iter().max_by_key(|source| places[**source].0) {
            Some(&source) => {
                places[node].0 = places[source].0 + 1;
                followers[source].push(node);
            }
            None => pending.insert(0, node),
        }
    }
    let mut row = 0;
    while let Some(node) = pending.pop() {
        places[node].1 = row;
        row += usize::from(followers[node].is_empty());
        pending.extend(followers[node].iter().rev());
    }
    places
}

fn edge(from: (usize, usize), to: (usize, usize), relation: Relation) -> Markup {
    let x1 = from.0 + NODE.0;
    let y1 = from.1 + NODE.1 / 2;
    let x2 = to.0;
    let y2 = to.1 + NODE.1 / 2;
    let end = x1 + 28;
    // The label lies over the straight part of the line.
    let label = (if y1 == y2 { x1 } else { end - 12 } + x2) / 2;
    html! {
        g .edge .child[relation == Relation::Child] {
            path .line d=(format!("M{x1} {y1}C{end} {y1} {x1} {y2} {end} {y2}H{x2}")) {}
            path d=(format!("M{x2} {y2}m-7 -4l6 4l-6 4")) {}
            text x=(label) y=(y2 - 8) { (relation.word()) }
        }
    }
}

fn draw(Node { task, details, .. }: &Node, (x, y): (usize, usize)) -> Markup {
    html! {
        foreignObject id={ "node-" (task.id) } x=(x) y=(y) width=(NODE.0) height=(NODE.1) {
            a .node href=(links::task(&task.id)) title=(widgets::title(details)) {
                span .thumbnail data-thumbnail={ "timeline-" (task.id) } data-keep {}
                span .title { (widgets::title(details)) }
                span .about { (widgets::state(task.state())) span .muted { (widgets::agent_name(&task.agent)) } }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_lies_right_of_all_its_sources_and_on_no_other_node() {
        let sources = [vec![], vec![0], vec![0], vec![], vec![1], vec![3, 4], vec![1]];
        assert_eq!(place(&sources), [(0, 0), (1, 0), (1, 2), (0, 3), (2, 0), (3, 0), (2, 1)]);
    }
}
