//! The attributes of a span or of a resource, with their values.

use std::{borrow::Cow, net::IpAddr};

use super::{Attr, Evidence, Incomplete};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(Cow<'static, str>),
    Number(u64),
    Signed(i64),
    Address(IpAddr),
    Incomplete(Incomplete),
    Evidence(Evidence),
}

macro_rules! value_from {
    ($($variant:ident: $type:ty,)+) => {
        $(impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        })+
    };
}

value_from! {
    Text: &'static str,
    Text: String,
    Text: Cow<'static, str>,
    Number: u64,
    Address: IpAddr,
    Incomplete: Incomplete,
    Evidence: Evidence,
}

/// A value as OTLP has it.
pub enum Scalar<'a> {
    Text(Cow<'a, str>),
    Integer(i64),
}

impl Value {
    /// A host, which may be given by its address or by its name.
    pub fn host(host: String) -> Self {
        host.parse().map_or_else(|_| host.into(), Self::Address)
    }

    pub fn scalar(&self) -> Scalar<'_> {
        match self {
            Self::Text(text) => Scalar::Text(Cow::Borrowed(text)),
            Self::Number(number) => Scalar::Integer((*number).min(i64::MAX as u64) as i64),
            Self::Signed(number) => Scalar::Integer(*number),
            Self::Address(address) => Scalar::Text(address.to_string().into()),
            Self::Incomplete(reason) => Scalar::Text(reason.name().into()),
            Self::Evidence(evidence) => Scalar::Text(evidence.name().into()),
        }
    }

    /// The text that a user sees of a value that is not a number.
    pub fn to_text(&self) -> Option<Cow<'_, str>> {
        if let Scalar::Text(text) = self.scalar() { Some(text) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attributes<K = Attr>(pub Vec<(K, Value)>);

/// The attributes of the process that a trace comes from.
pub type Resource = Attributes<&'static str>;

impl<K> Default for Attributes<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Copy + PartialEq> Attributes<K> {
    pub fn set(&mut self, key: K, value: impl Into<Value>) {
        self.0.push((key, value.into()));
    }

    pub fn set_some(&mut self, key: K, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    /// Adds to a number, which starts at 0.
    pub fn add(&mut self, key: K, amount: u64) {
        match self.0.iter_mut().find(|(name, _)| *name == key) {
            Some((_, Value::Number(sum))) => *sum = sum.saturating_add(amount),
            None if amount > 0 => self.set(key, amount),
            _ => {}
        }
    }

    pub fn remove(&mut self, key: K) {
        self.0.retain(|(name, _)| *name != key);
    }

    pub fn get(&self, key: K) -> Option<&Value> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn text(&self, key: K) -> Option<&str> {
        if let Value::Text(text) = self.get(key)? { Some(text) } else { None }
    }

    /// Returns a number without its sign.
    pub fn number(&self, key: K) -> Option<u64> {
        match self.get(key)? {
            Value::Number(number) => Some(*number),
            Value::Signed(number) => Some(number.unsigned_abs()),
            _ => None,
        }
    }
}

impl Attributes {
    pub fn client_address(&self) -> Option<IpAddr> {
        if let Value::Address(address) = self.get(Attr::ClientAddress)? {
            Some(*address)
        } else {
            None
        }
    }

    pub fn incomplete(&self) -> Option<Incomplete> {
        if let Value::Incomplete(reason) = self.get(Attr::Incomplete)? {
            Some(*reason)
        } else {
            None
        }
    }
}

impl Resource {
    /// Returns these and the `added` ones. A later one replaces an earlier one of the same name.
    pub fn overridden_by<'a>(&self, added: &'a [(String, String)]) -> Vec<(&'a str, Value)> {
        let mut all: Vec<(&str, _)> = self.0.clone();
        for (name, value) in added {
            all.retain(|(known, _)| known != name);
            all.push((name, value.clone().into()));
        }
        all
    }
}
