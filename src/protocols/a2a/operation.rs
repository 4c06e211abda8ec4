//! The protocol's operations by name.

macro_rules! operations {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Operation { $($name),* }

        impl Operation {
            pub(super) fn named(name: &str) -> Option<Self> {
                match name { $(stringify!($name) => Some(Self::$name),)* _ => None }
            }

            pub(super) fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }
        }
    };
}

operations! {
    SendMessage, SendStreamingMessage, GetTask, ListTasks, CancelTask, SubscribeToTask,
    CreateTaskPushNotificationConfig, GetTaskPushNotificationConfig,
    ListTaskPushNotificationConfigs, DeleteTaskPushNotificationConfig, GetExtendedAgentCard,
}

impl Operation {
    pub(super) fn streams(self) -> bool {
        matches!(self, Self::SendStreamingMessage | Self::SubscribeToTask)
    }

    pub(super) fn sends(self) -> bool {
        matches!(self, Self::SendMessage | Self::SendStreamingMessage)
    }
}
