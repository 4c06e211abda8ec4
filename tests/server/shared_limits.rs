//! How shared limits are defined, and the steps of an agent in Rust under them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use a2ad::proto::*;
use a2ad::{AgentConfig, Limit, Step, Turn};
use futures_util::future::{join_all, try_join_all};

use crate::support::*;

/// Counts the calls to a provider that are under way.
#[derive(Default)]
struct Provider {
    calls: AtomicUsize,
    most_calls: AtomicUsize,
}

impl Provider {
    async fn call(&self) {
        let calls = self.calls.fetch_add(1, Ordering::SeqCst) + 1;
        self.most_calls.fetch_max(calls, Ordering::SeqCst);
        tokio::time::sleep(Duration::from_millis(10)).await;
        self.calls.fetch_sub(1, Ordering::SeqCst);
    }
}

fn limited(name: &str) -> Step {
    Step::new(name).limit("api")
}

/// Makes three calls at once, in steps inside a step under the same limit.
fn nesting(provider: &Arc<Provider>) -> AgentConfig {
    let provider = provider.clone();
    AgentConfig::new(move |turn: Turn| {
        let provider = provider.clone();
        async move {
            let handle = turn.accept();
            let task = &handle;
            let provider = &*provider;
            let outer = task.step(limited("outer"), (), move |_| async move {
                let inner = (0..3).map(move |index| {
                    task.step(limited("inner"), index, move |_| async move {
                        provider.call().await;
                        Ok(())
                    })
                });
                Ok(try_join_all(inner).await?)
            });
            outer.await?;
            Ok(handle.complete_with("done"))
        }
    })
}

#[tokio::test]
async fn nested_steps_share_one_place_and_count_against_the_rate() {
    let provider = Arc::default();
    let limit = Limit::new().concurrency(1).rate(20, Duration::from_secs(1));
    let server = Embedded::start(in_memory(nesting(&provider)).limit("api", limit)).await;
    let client = server.client();
    let began = Instant::now();
    let tasks = join_all(["a", "b", "c"].map(|text| client.run(text))).await;
    assert!(tasks.iter().all(|task| said(task) == "done"));
    assert_eq!(provider.most_calls.load(Ordering::SeqCst), 1);
    assert!(began.elapsed() >= Duration::from_millis(11 * 50));
}

#[tokio::test]
async fn an_unknown_limit_fails_the_task_before_any_call() {
    let provider = Arc::default();
    let (_server, client) = Embedded::of(nesting(&provider)).await;
    let task = client.run("go").await;
    assert_eq!(task.state(), TaskState::Failed);
    assert_has(&said(&task), r#"no limit named "api"; define it under [limits.api]"#);
    assert_eq!(provider.most_calls.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn a_bad_limit_is_refused_with_its_line() {
    for (config, problem) in [
        ("[limits.api]", ":1: the limit `api` needs `concurrency`, `rate` or both"),
        (
            "[limits.api]\nconcurrency = 0",
            ":2: `concurrency` must be a whole number of more than 0",
        ),
        (
            "[limits.api]\nrate = '5 rpm'",
            ":2: `rate` must be a whole number of more than 0 and a time",
        ),
        ("[limits.api]\nrate = '5/0s'", "needs a rate whose period is more than 0"),
        ("[limits.api]\nburst = 5", ":2: `burst` is not a setting of a limit"),
        ("[limits.api]\nrate = 5\nlease = '5s'", ":3: `lease` is a setting of the server"),
        ("[limits]\nconcurrency = 5", ":2: `concurrency` must be a table; each limit is written"),
    ] {
        let setup = Setup::new(&["--config", "a2ad.toml"]).file("a2ad.toml", config);
        assert_has(&setup.refusal(&["check"]).await, problem);
    }
    let builder = in_memory(nesting(&Arc::default())).limit("api", Limit::new());
    assert_has(&builder.build().await.unwrap_err().to_string(), "a concurrency, a rate or both");
}
