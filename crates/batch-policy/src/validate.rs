//! The rules that turn settings into a policy.

use crate::{
    Failure, Field, Ladder, MAX_BUCKET, Policy, PolicyError, Reason, Settings, Value,
    ladder::check_increasing,
};

/// Gathers failures. A field that fails comes back as `None`, which keeps it out of comparisons.
struct Rules<'a> {
    settings: &'a Settings,
    failures: Vec<Failure>,
}

impl<'a> Rules<'a> {
    fn check<T>(&mut self, result: Result<T, Failure>) -> Option<T> {
        result.map_err(|failure| self.failures.push(failure)).ok()
    }

    fn given(&self, field: Field) -> Option<&'a Value> {
        self.settings.get(field).filter(|&value| *value != Value::Null)
    }

    fn required(&mut self, field: Field, when: &str) -> Option<&'a Value> {
        let missing = || field.fails(Reason::Missing, format!("must be set{when}"));
        self.check(self.given(field).ok_or_else(missing))
    }

    fn positive(&mut self, field: Field, value: Option<&Value>) -> Option<i128> {
        self.check(field.integer(value?).and_then(|integer| field.positive(integer)))
    }

    fn limit(&mut self, field: Field, when: &str, most: u32) -> Option<u32> {
        let value = self.required(field, when)?;
        self.check(field.integer(value).and_then(|integer| field.up_to(integer, most)))
    }

    fn switch(&mut self, field: Field) -> Option<bool> {
        self.check(match self.given(field) {
            None => Ok(false),
            Some(Value::Bool(on)) => Ok(*on),
            Some(other) => {
                Err(field
                    .fails(Reason::NotBoolean, format!("must be true or false, but is {other}")))
            }
        })
    }

    fn covers(&mut self, field: Field, value: Option<i128>, running: Option<u32>) {
        if let Some((value, running)) = value.zip(running)
            && value < running.into()
        {
            let message = format!("{value} is below max_running_requests, {running}");
            self.failures.push(field.fails(Reason::BelowRunning, message));
        }
    }

    fn graphs(&mut self, running: Option<u32>) -> Option<Ladder> {
        const WHEN: &str = " while graphs are on";
        let cap = self.limit(Field::CudaGraphMaxBs, WHEN, MAX_BUCKET).map(i128::from);
        let sizes =
            self.required(Field::CudaGraphBs, WHEN).and_then(|list| self.check(buckets(list)));
        let ladder = sizes.zip(cap).and_then(|(sizes, cap)| {
            let top = sizes[sizes.len() - 1];
            self.check(if top == cap {
                Ok(Ladder::from_checked(sizes.into_iter().map(|size| size as u32).collect()))
            } else {
                let message =
                    format!("the largest bucket is {top}, but cuda_graph_max_bs is {cap}");
                Err(Field::CudaGraphBs.fails(Reason::TopMismatch, message))
            })
        });
        self.covers(Field::CudaGraphMaxBs, cap, running);
        ladder
    }

    fn compile_cap(&mut self, running: Option<u32>) -> Option<i128> {
        let field = Field::TorchCompileMaxBs;
        let on = self.switch(Field::EnableTorchCompile) == Some(true);
        let given =
            if on { self.required(field, " while compilation is on") } else { self.given(field) };
        let cap = self.positive(field, given).filter(|_| on);
        self.covers(field, cap, running);
        cap
    }

    /// Unlike the other fields, a buffer size below 1 is still compared with the request limit.
    fn buffer(&mut self, size: &Value, running: Option<u32>) -> Option<i128> {
        let field = Field::ModelBufferBs;
        if *size == Value::Null {
            return None;
        }
        let size = self.check(field.integer(size))?;
        self.check(field.positive(size));
        self.covers(field, Some(size), running);
        Some(size)
    }
}

fn buckets(list: &Value) -> Result<Vec<i128>, Failure> {
    let refuse = |message| Field::CudaGraphBs.fails(Reason::NotSequence, message);
    let Value::List(items) = list else {
        return Err(refuse(format!("must be a list of integers, but is {list}")));
    };
    let sizes = items.iter().map(|item| match item {
        Value::Integer(size) => Ok(*size),
        other => Err(refuse(format!("must be a list of integers, but holds {other}"))),
    });
    let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
    check_increasing(&sizes).map(|()| sizes)
}

impl Settings {
    /// Checks these settings for `model`, whose buffers hold `model_buffer_bs` requests if that is
    /// known. The error lists every failure, not just the first.
    pub fn validate(
        &self,
        model: &str,
        model_buffer_bs: impl Into<Value>,
    ) -> Result<Policy, PolicyError> {
        let mut rules = Rules { settings: self, failures: Vec::new() };
        let running = rules.limit(Field::MaxRunningRequests, "", u32::MAX);
        let graphs_on = rules.switch(Field::DisableCudaGraph) == Some(false);
        let ladder = graphs_on.then(|| rules.graphs(running)).flatten();
        let compile_cap = rules.compile_cap(running);
        let buffer = rules.buffer(&model_buffer_bs.into(), running);

        // No batch is larger than `u32::MAX`, so a higher cap means the same.
        let narrow = |cap: i128| u32::try_from(cap).unwrap_or(u32::MAX);
        match running {
            Some(max_running_requests) if rules.failures.is_empty() => Ok(Policy {
                model: model.to_owned(),
                max_running_requests,
                ladder,
                compile_cap: compile_cap.map(narrow),
                model_buffer_bs: buffer.map(narrow),
            }),
            _ => Err(PolicyError { model: Some(model.to_owned()), failures: rules.failures }),
        }
    }
}
