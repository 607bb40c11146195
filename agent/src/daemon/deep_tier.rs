//! Carries out the schedule of the deep tier: it observes the servers, tells the kernel, and has
//! the probes attached and detached.

use std::{
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use borehole_common::{policy::Policy, tier::Tier};
use borehole_engine::{
    assemble::DeepCoverage,
    tier::{Announcement, Demand, Needs, Observation, Peers, Reason, Scheduler, SlotPeriod, Slots},
};
use borehole_model::{
    event::Pid,
    loss::{Loss, Losses},
    sampling::Rate,
    text,
    time::KernelTime,
};
use borehole_probe::{
    capture::{Probes, Switcher},
    clock::cpu_time_of,
};
use foldhash::HashMap;

use super::intake::Intake;
use crate::control::DeepTierStatus;

/// How often the servers' CPU time is read, and their requests are looked through for slow ones.
const LOOK_PERIOD: Duration = Duration::from_millis(100);
/// After a switch has failed or has taken this long, the next waits. The host is then in trouble.
const SLOW_SWITCH: Duration = Duration::from_secs(2);
const BACK_OFF: Duration = Duration::from_secs(5);
/// How long a change of settings waits for the probes that it needs.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(1);

/// `--deep-tier`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    #[default]
    Auto,
    Always,
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        match text::fold(typed).as_str() {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            _ => Err("give auto or always"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub mode: Mode,
    pub period: SlotPeriod,
    /// It places the slots. Peers have the same one.
    pub key: [u8; 32],
}

pub struct DeepTier {
    mode: Mode,
    period: SlotPeriod,
    scheduler: Scheduler,
    /// That of the highest rate at which detail is wanted. Nothing while no deep probe is.
    threshold: Option<u64>,
    pub has_flight_recorder: bool,
    /// As the kernel has it.
    tier: Tier,
    /// What the other nodes last said, and what they have to hear.
    pub peers: Peers,
    pub announcement: Announcement,
    wake: Option<KernelTime>,
    last_look: KernelTime,
    cpu_times: HashMap<Pid, Duration>,
    /// When the switch that is under way was ordered.
    ordered: Instant,
    next_order: Instant,
    problem: Option<String>,
    losses: Arc<Losses>,
}

impl DeepTier {
    pub fn new(options: Options, now: KernelTime, losses: Arc<Losses>) -> Self {
        Self {
            mode: options.mode,
            period: options.period,
            scheduler: Scheduler::new(Slots::new(options.period, options.key), now),
            threshold: None,
            has_flight_recorder: false,
            tier: Tier::CONTINUOUS,
            peers: Peers::default(),
            announcement: Announcement::default(),
            wake: None,
            last_look: now,
            cpu_times: HashMap::default(),
            ordered: Instant::now(),
            next_order: Instant::now(),
            problem: None,
            losses,
        }
    }

    pub fn set_needs(&mut self, policy: Policy, has_deep_probes: bool) {
        let thresholds =
            policy.by_method.into_iter().chain([policy.unknown_method, policy.background]);
        self.threshold = thresholds.min().filter(|_| has_deep_probes);
    }

    /// Takes a step, and waits for the probes if the deep tier has to be on from now.
    pub fn follow_change(&mut self, probes: &mut Probes, intake: &mut Intake) {
        let deadline = Instant::now() + CHANGE_TIMEOUT;
        self.step(probes, intake);
        while self.announcement.demand == Demand::Continuous
            && self.uses_slots()
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(2));
            self.step(probes, intake);
        }
    }

    pub fn uses_slots(&self) -> bool {
        self.tier.uses_slots != 0
    }

    /// Nothing while there are no slots.
    pub fn slot_period(&self) -> Option<Duration> {
        self.uses_slots().then_some(self.period.0)
    }

    /// How long the agent may sleep before the next step.
    pub fn pause(&self, now: KernelTime) -> Duration {
        self.wake.map_or(Duration::MAX, |wake| wake.since(now))
    }

    fn needs(&self, probes: &Probes) -> Needs {
        let stays_on = match () {
            _ if self.mode == Mode::Always => Some(Reason::Setting),
            _ if probes.switcher.is_none() => Some(Reason::Kernel),
            _ if self.has_flight_recorder => Some(Reason::FlightRecorder),
            // There is nothing to detach, and so no cause to sample in slots.
            _ if self.threshold.is_none() => Some(Reason::LightTraffic),
            _ => None,
        };
        Needs { stays_on, threshold: self.threshold.unwrap_or(Rate::NEVER.threshold) }
    }

    pub fn step(&mut self, probes: &mut Probes, intake: &mut Intake) {
        if let Some(switcher) = &mut probes.switcher {
            self.note_outcome(switcher);
        }
        let mut seen = Observation {
            now: intake.reader.now(),
            is_attached: probes.switcher.as_ref().is_none_or(Switcher::is_attached),
            starts: intake.reader.starts(),
            peers: self.peers,
            ..Observation::default()
        };
        let now = seen.now.kernel;
        if now.since(self.last_look) >= LOOK_PERIOD {
            self.last_look = now;
            seen.server_cpu = self.server_cpu(intake.assembler.servers().map(|server| server.pid));
            seen.trigger = self.uses_slots().then(|| intake.assembler.take_trigger(now)).flatten();
        }
        let plan = self.scheduler.step(self.needs(probes), seen, || {
            let tick = intake.drain(true);
            intake.assembler.has_sampled_work(&tick)
        });
        self.losses.add(Loss::SlotMissed, plan.has_missed_slot.into());
        (self.announcement, self.wake) = (plan.announcement, plan.wake);
        if plan.tier != self.tier {
            self.set_tier(plan.tier, probes, intake);
        }
        let switcher = probes.switcher.as_mut().filter(|_| Instant::now() >= self.next_order);
        if switcher.is_some_and(|switcher| switcher.order(plan.attaches)) {
            self.ordered = Instant::now();
        }
    }

    fn note_outcome(&mut self, switcher: &mut Switcher) {
        let Some(outcome) = switcher.poll() else { return };
        let done = if switcher.is_attached() { "attached" } else { "detached" };
        log::debug!("the deep tier was {done} in {:?}", self.ordered.elapsed());
        if outcome.is_err() || self.ordered.elapsed() >= SLOW_SWITCH {
            self.next_order = Instant::now() + BACK_OFF;
        }
        let problem = outcome.err().map(|error| error.to_string());
        match (std::mem::replace(&mut self.problem, problem), &self.problem) {
            (None, Some(problem)) => log::warn!("the deep tier is not switched for now: {problem}"),
            (Some(_), None) => log::info!("the deep tier is switched again"),
            _ => {}
        }
    }

    fn server_cpu(&mut self, pids: impl Iterator<Item = Pid>) -> Duration {
        let times = pids.filter_map(|pid| Some((pid, cpu_time_of(pid)?))).collect();
        let before = std::mem::replace(&mut self.cpu_times, times);
        let used = |(pid, time): (&Pid, &Duration)| Some(time.saturating_sub(*before.get(pid)?));
        self.cpu_times.iter().filter_map(used).sum()
    }

    /// The engine hears of the switch between the events from before it and those from after.
    fn set_tier(&mut self, tier: Tier, probes: &mut Probes, intake: &mut Intake) {
        if let Err(error) = probes.set_tier(tier) {
            return log::warn!("{error}");
        }
        let (before, switched) =
            (std::mem::replace(&mut self.tier, tier), KernelTime(tier.switched));
        if tier.is_off > before.is_off {
            let tick = intake.drain(true);
            intake.assembler.cut_off(switched, &tick);
        }
        let since = (tier.is_off == 0).then_some(switched);
        intake.reader.calls_since = since.unwrap_or(KernelTime(u64::MAX));
        intake
            .assembler
            .set_deep_coverage(DeepCoverage { since, is_intermittent: self.uses_slots() });
    }

    /// Nothing while no deep probe is wanted.
    pub fn status(&self) -> Option<DeepTierStatus> {
        let usage = &self.scheduler.usage;
        let seconds =
            |(reason, time): (Reason, Duration)| (reason.name().into(), time.as_secs_f64());
        self.threshold.map(|_| DeepTierStatus {
            on_for: usage.reason.map(|reason| reason.name().into()),
            uses_slots: self.uses_slots(),
            share: usage.recent_share(),
            seconds_on: usage.by_reason().map(seconds).collect(),
            slots: usage.slots,
            problem: self.problem.clone(),
        })
    }
}
