//! Finds the request that a task works for, and the functions that it is working under.

use borehole_model::{
    event::{Context, Stack, Task},
    server::Server,
    span::Evidence,
    time::KernelTime,
};

use super::{
    http::Http,
    internode::ServedCalls,
    open_trace::OpenTraceId,
    table::TraceTable,
    task_tree::{CallPath, StackSample, TaskTree},
};

/// The evidence for a parent that was found through the task that made the call.
pub fn link_through(task: Task) -> Evidence {
    match task.goid {
        0 => Evidence::Thread,
        _ if task.is_of_tokio() => Evidence::Task,
        _ => Evidence::Goroutine,
    }
}

/// What a part of the assembler needs in order to put a task's work in the right trace.
pub struct Attribution<'a> {
    pub server: &'a Server,
    pub table: &'a mut TraceTable,
    pub task_tree: &'a mut TaskTree,
    pub http: &'a Http,
    pub served_calls: &'a ServedCalls,
}

impl Attribution<'_> {
    /// The request that `task` works for, where the evidence allows only one answer.
    pub fn request_of(
        &self,
        task: Task,
        context: Context,
        time: KernelTime,
    ) -> Option<OpenTraceId> {
        match context.connection {
            Context::SERVES_CALL => self.served_calls.get(context.stream),
            _ => self.http.request_of(task, context, time),
        }
    }

    /// Returns the request of a task with this stack, and its place in that request's work.
    pub fn locate(
        &mut self,
        task: Task,
        context: Context,
        stack: Stack,
        time: KernelTime,
    ) -> (Option<OpenTraceId>, CallPath) {
        let purpose = self.request_of(task, context, time);
        let sample = StackSample { task, stack, purpose, time, entering: None };
        (purpose, self.task_tree.locate(self.server, &sample))
    }
}
