//! The open loop at a series of rates.

use super::{AppendReport, AppendWorkload};
use crate::{Result, Setup, require};

const STEPS_MAX: usize = 100;

#[derive(Clone, Debug)]
pub struct Sweep {
    /// The workload of each step, except for its rate.
    pub workload: AppendWorkload,
    /// If there are none, `steps` rates lead up to the peak of a closed loop.
    pub rates: Vec<f64>,
    pub steps: usize,
}

impl Sweep {
    /// Calls `on_step` with each rate and its result. Every step has new logs.
    pub fn run<E: From<crate::Error>>(
        &self,
        setup: &Setup,
        mut on_step: impl FnMut(f64, AppendReport) -> Result<(), E>,
    ) -> Result<(), E> {
        require((1..=STEPS_MAX).contains(&self.steps), format!("--steps must be from 1 to {STEPS_MAX}"))?;
        let at = |rate| AppendWorkload { rate: Some(rate), ..self.workload.clone() };
        self.rates.iter().try_for_each(|&rate| at(rate).check())?;
        let open = at(1.0);
        let client = open.connect(setup)?;
        let mut rates = self.rates.clone();
        if rates.is_empty() {
            let closed = AppendWorkload { rate: None, in_flight: Some(open.in_flight()), ..open };
            let peak = closed.run(setup, &client, || {})?.measurement.ops_per_s();
            // The shares are squares, because latency changes most at light load.
            let share = |step: usize| (step as f64 / self.steps as f64).powi(2);
            rates.extend((1..=self.steps).map(|step| (peak * share(step)).round().max(1.0)));
        }
        rates.into_iter().try_for_each(|rate| on_step(rate, at(rate).run(setup, &client, || {})?))
    }
}
