//! The steps of an agent in Rust.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use a2ad::proto::*;
use a2ad::{AgentConfig, AgentResult, BoxError, Step, StepError, TaskHandle, Turn, Wait};

use crate::support::*;

/// The side effects of a test's agent, in their order.
#[derive(Clone, Default)]
struct Effects(Arc<Mutex<Vec<String>>>);

impl Effects {
    /// Returns how often the effect has now happened.
    fn add(&self, effect: impl Into<String>) -> usize {
        let effect = effect.into();
        let mut all = self.0.lock().unwrap();
        all.push(effect.clone());
        all.iter().filter(|it| **it == effect).count()
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    fn agent<F>(&self, run: fn(TaskHandle, Self) -> F) -> AgentConfig
    where
        F: Future<Output = AgentResult> + Send + 'static,
    {
        let effects = self.clone();
        AgentConfig::new(move |turn: Turn| run(turn.accept(), effects.clone()))
    }
}

async fn charge(task: &TaskHandle, effects: &Effects, card: &str) -> Result<String, StepError> {
    task.step("charge", card, |_| async move {
        effects.add(card);
        if card == "red" { Err("declined".into()) } else { Ok(format!("paid {card}")) }
    })
    .await
}

fn wake_at_once(task: TaskHandle) -> AgentResult {
    Ok(task.wait(Wait::time(Duration::ZERO)))
}

#[tokio::test]
async fn a_wake_gets_each_result_and_each_caught_error_in_any_order() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let cards =
            if task.wakes() == 0 { ["red", "green", "blue"] } else { ["blue", "red", "green"] };
        let mut said = Vec::new();
        for card in cards {
            said.push(charge(&task, &effects, card).await.unwrap_or_else(|it| it.to_string()));
        }
        if task.wakes() == 0 { wake_at_once(task) } else { Ok(task.complete_with(said.join("; "))) }
    });
    let (_server, client) = Embedded::of(agent).await;
    let task = client.run("go").await;
    assert_eq!(said(&task), r#"paid blue; the step "charge" failed: declined; paid green"#);
    assert_eq!(effects.all(), ["red", "green", "blue"]);
}

#[tokio::test]
async fn a_changed_argument_fails_the_task_unless_the_step_has_a_key() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let step = Step::new("refund").key(task.text().replace("none", ""));
        let effects = &effects;
        task.step(step, task.wakes(), |_| async move { Ok(effects.add("refund")) }).await?;
        if task.wakes() == 0 { wake_at_once(task) } else { Ok(task.complete()) }
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(client.run("order 7").await.state(), TaskState::Completed);
    let task = client.run("none").await;
    assert_eq!(task.state(), TaskState::Failed);
    assert_has(&said(&task), r#"The step "refund" cannot be told from step 1"#);
    assert_eq!(effects.all().len(), 2);
}

#[tokio::test]
async fn a_new_call_waits_for_a_slower_branch_to_claim_its_step() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        if task.wakes() == 0 {
            charge(&task, &effects, "green").await?;
            return wake_at_once(task);
        }
        let slow = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            charge(&task, &effects, "green").await
        };
        let (blue, green) = tokio::try_join!(charge(&task, &effects, "blue"), slow)?;
        Ok(task.complete_with(format!("{blue}, {green}")))
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(said(&client.run("go").await), "paid blue, paid green");
    assert_eq!(effects.all(), ["green", "blue"]);
}

#[tokio::test]
async fn only_named_errors_and_timeouts_are_tried_again_under_one_key() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let step = Step::new("model")
            .attempts(9)
            .backoff(Duration::from_millis(1), Duration::from_millis(1))
            .timeout(Duration::from_millis(100))
            .retry_when(|error| (error.to_string() == "429").then_some(Duration::ZERO));
        let effects = &effects;
        let called = task.step(step, (), |it| async move {
            assert_eq!(effects.add(it.idempotency_key()), it.number() as usize);
            match it.number() {
                1 => Err::<(), BoxError>("429".into()),
                2 => std::future::pending().await,
                _ => Err("400".into()),
            }
        });
        let error = called.await.unwrap_err();
        Ok(task.complete_with(error.to_string()))
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(said(&client.run("go").await), r#"the step "model" failed: 400"#);
    assert_eq!(effects.all().len(), 3);
}

#[tokio::test]
async fn a_step_that_is_tried_again_repeats_only_the_failed_step_inside_it() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let outer = Step::new("outer").attempts(2).backoff(Duration::ZERO, Duration::ZERO);
        let (handle, effects) = (&task, &effects);
        let inside = |_| async move {
            charge(handle, effects, "green").await?;
            let ship = |_| async move {
                if effects.add("ship") == 1 { Err("busy".into()) } else { Ok(()) }
            };
            Ok(handle.step("ship", (), ship).await?)
        };
        task.step(outer, (), inside).await?;
        Ok(task.complete())
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(client.run("go").await.state(), TaskState::Completed);
    assert_eq!(effects.all(), ["green", "ship", "ship"]);
}

#[tokio::test]
async fn a_long_pause_holds_no_slot() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let (text, effects) = (&task.text(), &effects);
        let step = Step::new("model").attempts(2).retry_when(|_| Some(Duration::from_secs(5)));
        let call = |_| async move {
            if effects.add(text) == 1 && text == "slow" { Err("429".into()) } else { Ok(()) }
        };
        task.step(step, (), call).await?;
        Ok(task.complete())
    });
    let (_server, client) = Embedded::of(agent.concurrency(1)).await;
    let slow = client.start("slow").await;
    assert_eq!(client.run("quick").await.state(), TaskState::Completed);
    assert_eq!(client.settled(&slow.id).await.state(), TaskState::Completed);
    assert_eq!(effects.all(), ["slow", "quick", "slow"]);
}

#[tokio::test]
async fn only_a_turn_that_has_said_where_its_effects_are_runs_again_by_default() {
    let agent = Effects::default().agent(|task, effects| async move {
        match &*task.text() {
            "step" => drop(charge(&task, &effects, "green").await?),
            "checkpoint" => task.checkpoint_next(1),
            "declared" => task.declare_resumable().await?,
            _ => task.add_usage("small", 1, 1).await?,
        }
        Ok(if task.attempt() == 1 { task.cut_short("lost") } else { task.complete() })
    });
    let (_server, client) = Embedded::of(agent).await;
    let states = futures_util::future::join_all(
        ["step", "checkpoint", "declared", "usage"].map(async |it| client.run(it).await.state()),
    );
    use TaskState::{Completed, Failed};
    assert_eq!(states.await, [Completed, Completed, Completed, Failed]);
}

#[tokio::test]
async fn a_finished_step_starts_the_count_of_attempts_again() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        for card in 0..task.attempt().min(3) {
            charge(&task, &effects, &card.to_string()).await?;
        }
        let attempt = task.attempt();
        Ok(task.cut_short(format!("lost attempt {attempt}")))
    });
    let (_server, client) = Embedded::of(agent.max_attempts(2)).await;
    assert_eq!(said(&client.run("go").await), "lost attempt 4");
    assert_eq!(effects.all(), ["0", "1", "2"]);
}

#[tokio::test]
async fn an_answer_starts_with_no_steps() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        charge(&task, &effects, "green").await?;
        Ok(task.input_required("Again?"))
    });
    let (_server, client) = Embedded::of(agent).await;
    let task = client.run("go").await;
    client.run(answer_to(&task, "yes")).await;
    assert_eq!(effects.all(), ["green", "green"]);
}

#[tokio::test]
async fn steps_past_the_size_of_a_task_are_refused_before_their_call() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let effects = &effects;
        loop {
            let read = |_| async move { Ok("x".repeat(400_000 + effects.add("read"))) };
            task.step("read", (), read).await?;
        }
    });
    let builder = in_memory(agent).max_request_size(1 << 19).max_task_size(1 << 20);
    let server = Embedded::start(builder).await;
    assert_has(&said(&server.client().run("go").await), r#"step "read" was refused"#);
    assert_eq!(effects.all().len(), 3);
}

#[tokio::test]
async fn usage_makes_no_task_exist() {
    async fn agent(turn: Turn) -> AgentResult {
        turn.add_usage("small", 3, 4).await?;
        Ok(turn.reply("hello"))
    }
    let (_server, client) = Embedded::of(agent).await;
    let answer = client.send("hi").await.unwrap();
    assert!(matches!(answer, send_message_response::Payload::Message(_)), "{answer:?}");
}

async fn pay_within(task: &TaskHandle, effects: &Effects, limit: Duration, is_slow: bool) -> bool {
    let pay = task.step("pay", (), |it| async move {
        effects.add(it.idempotency_key());
        if is_slow { std::future::pending().await } else { Ok(()) }
    });
    tokio::time::timeout(limit, pay).await.is_ok()
}

#[tokio::test]
async fn a_call_that_follows_an_abandoned_one_keeps_its_key() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        while effects.all().is_empty() {
            pay_within(&task, &effects, Duration::from_millis(50), true).await;
        }
        assert!(pay_within(&task, &effects, Duration::MAX, false).await);
        Ok(task.complete())
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(client.run("go").await.state(), TaskState::Completed);
    let keys = effects.all();
    assert_eq!((keys.len(), &keys[0]), (2, &keys[1]));
}

#[tokio::test]
async fn a_call_that_was_given_up_for_a_fallback_is_not_made_by_a_rerun() {
    let effects = Effects::default();
    let agent = effects.agent(|task, effects| async move {
        let is_patient = task.wakes() > 0 && task.text() == "patient";
        let limit = if is_patient { Duration::MAX } else { Duration::from_millis(500) };
        if !pay_within(&task, &effects, limit, task.wakes() == 0).await {
            charge(&task, &effects, "green").await?;
        }
        if task.wakes() == 0 { wake_at_once(task) } else { Ok(task.complete()) }
    });
    let (_server, client) = Embedded::of(agent).await;
    assert_eq!(client.run("same").await.state(), TaskState::Completed);
    assert_has(&said(&client.run("patient").await), r#"gave the step "pay" up"#);
    // Each task has made its payment at most once, and its fallback once.
    let (fallbacks, keys): (Vec<_>, Vec<_>) =
        effects.all().into_iter().partition(|it| it == "green");
    assert_eq!(fallbacks.len(), 2);
    assert_eq!(keys.len(), std::collections::HashSet::<_>::from_iter(&keys).len());
}
