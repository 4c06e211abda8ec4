//! The operations as the gRPC service `a2ad.admin.v1.AdminService`.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, async_trait};

use super::{Admin, Operator};
use crate::proto::admin::admin_service_server::AdminService;
use crate::proto::admin::*;

/// The service for one call, whose operator is known.
pub(super) struct AdminEndpoint(pub(super) Arc<Admin>, pub(super) Operator);

macro_rules! service {
    ($($method:ident($request:ty) -> $response:ty;)*) => {
        #[async_trait]
        impl AdminService for AdminEndpoint {
            type ReadEventsStream = BoxStream<TaskEvent>;

            async fn read_events(
                &self,
                request: Request<ReadEventsRequest>,
            ) -> Result<Response<Self::ReadEventsStream>, Status> {
                let events = self.0.read_events(&self.1, request.into_inner()).await?;
                let events = self.0.handler.stream_while_allowed(&self.1.access, events);
                Ok(Response::new(events.map_err(Status::from).boxed()))
            }

            $(async fn $method(&self, request: Request<$request>) -> Result<Response<$response>, Status> {
                Ok(Response::new(self.0.$method(&self.1, request.into_inner()).await?))
            })*
        }
    };
}

service! {
    list_tasks(ListTasksRequest) -> ListTasksResponse;
    get_task(GetTaskRequest) -> TaskDetails;
    list_steps(ListStepsRequest) -> ListStepsResponse;
    get_step(GetStepRequest) -> Step;
    get_usage(GetUsageRequest) -> GetUsageResponse;
    answer_task(AnswerTaskRequest) -> AnswerTaskResponse;
    cancel_tasks(ChangeTasksRequest) -> ChangeTasksResponse;
    retry_tasks(ChangeTasksRequest) -> ChangeTasksResponse;
    delete_tasks(ChangeTasksRequest) -> ChangeTasksResponse;
    purge(PurgeRequest) -> PurgeResponse;
    list_webhooks(ListWebhooksRequest) -> ListWebhooksResponse;
    retry_webhooks(RetryWebhooksRequest) -> RetryWebhooksResponse;
    list_schedules(ListSchedulesRequest) -> ListSchedulesResponse;
    run_schedule(ScheduleRequest) -> Schedule;
    pause_schedule(ScheduleRequest) -> Schedule;
    resume_schedule(ScheduleRequest) -> Schedule;
    get_cluster(GetClusterRequest) -> Cluster;
    pause_agent(PauseAgentRequest) -> PauseAgentResponse;
    resume_agent(ResumeAgentRequest) -> ResumeAgentResponse;
}
