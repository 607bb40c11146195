//! Builds a target's sampling settings for tests.

use std::{str::FromStr, time::Duration};

use borehole_model::{sampling::Rate, text, trace_type::TypeSet};

use super::{Filter, Sampler};

fn list<T: FromStr<Err = &'static str>>(value: &str) -> Vec<T> {
    text::items(value).map(|item| item.parse().unwrap()).collect()
}

/// Reads settings such as `type=s3 sample_rate=0.1`. The others have their defaults.
pub fn sampler(settings: &str) -> Sampler {
    let mut it = Sampler {
        types: TypeSet::ALL,
        rate: Rate::new(1.0),
        rules: Vec::new(),
        keep_slow: None,
        keep_errors: false,
        stuck_after: None,
        filter: Filter::default(),
        trusted_proxies: Vec::new(),
        application_aware: true,
        follow_caller: true,
        caller_limit: 100,
    };
    for (key, value) in settings.split(' ').map(|pair| pair.split_once('=').unwrap()) {
        let names = || text::items(value).map(str::to_owned).collect();
        match key {
            "type" => it.types = value.parse().unwrap(),
            "sample_rate" => it.rate = value.parse().unwrap(),
            "span_sampling" => it.rules = list(value),
            "keep_slow" => {
                it.keep_slow = text::duration(value).ok();
                it.stuck_after = it.keep_slow.max(Some(Duration::from_secs(10)));
            }
            "keep_errors" => it.keep_errors = value == "on",
            "application_aware" => it.application_aware = value == "on",
            "follow_caller" => it.follow_caller = value == "on",
            "caller_limit" => it.caller_limit = value.parse().unwrap(),
            "bucket" => it.filter.buckets = names(),
            "prefix" => it.filter.prefixes = names(),
            "user" => it.filter.users = names(),
            "client" => it.filter.clients = list(value),
            _ => panic!("no test setting is named {key}"),
        }
    }
    it
}
