//! `a2ad tasks answer`.

use a2ad::BoxError;
use a2ad::proto::part::Content;
use a2ad::proto::{Message, Part, Value};
use clap::Args;

use super::client::Client;
use super::output::{escape, print, print_json};
use super::proto::{AnswerTaskRequest, GetTaskRequest};

#[derive(Args)]
pub(in crate::cli) struct Answer {
    /// The task
    id: String,
    /// The answer
    #[arg(required_unless_present = "data")]
    text: Option<String>,
    /// The answer as data, for a question that has a schema
    #[arg(long, value_name = "JSON", value_parser = parse_data)]
    data: Option<Value>,
    /// Answer only this question, as `tasks show` names it [default: the one that is open now]
    #[arg(long, value_name = "ID")]
    question: Option<String>,
}

fn parse_data(text: &str) -> Result<Value, serde_json::Error> {
    serde_json::from_str(text)
}

impl Answer {
    pub(super) async fn run(self, client: &Client, json: bool) -> Result<(), BoxError> {
        let Self { id, text, data, question } = self;
        let task = client.service().get_task(GetTaskRequest { id: id.clone() }).await?.into_inner();
        let open = task.question.ok_or("the task does not ask a question")?;
        let data = data.map(|it| Part { content: Some(Content::Data(it)), ..Part::default() });
        let parts = text.map(Part::text).into_iter().chain(data).collect();
        let answer = Some(Message { parts, ..Message::default() });
        let request = AnswerTaskRequest { id, answer, question_id: question.unwrap_or(open.id) };
        let response = client.service().answer_task(request).await?.into_inner();
        if json {
            return print_json(&response);
        }
        print(&format!("Answered: {}\n", escape(task.status_text.trim())))
    }
}
