//! The name of this node, and the choice among its pods.

use std::collections::BTreeMap;

use borehole_model::text;

#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub node: Option<String>,
    pub namespaces: Vec<String>,
    pub labels: Vec<Mark>,
    pub annotations: Vec<Mark>,
}

/// A key, and the value that it must have, if any.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark(String, Option<String>);

pub type Marks = BTreeMap<String, String>;

fn is_made_of(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub fn name(typed: &str) -> Result<String, &'static str> {
    let name = Some(text::unquote(typed).to_ascii_lowercase());
    name.filter(|it| is_made_of(it, "-.")).ok_or("give a name of letters, digits, hyphens and dots")
}

pub fn mark(typed: &str) -> Result<Mark, &'static str> {
    let typed = text::unquote(typed);
    let (key, value) = typed.split_once('=').map_or((typed, None), |(key, it)| (key, Some(it)));
    let (key, value) = (text::unquote(key), value.map(text::unquote));
    let is_one = is_made_of(key, "-./_") && value.is_none_or(|it| !it.contains('='));
    let mark = is_one.then(|| Mark(key.into(), value.map(str::to_owned)));
    mark.ok_or("give one KEY or KEY=VALUE, such as app=minio, and repeat the flag for others")
}

impl Choice {
    pub fn takes_all(&self) -> bool {
        self.namespaces.is_empty() && self.labels.is_empty() && self.annotations.is_empty()
    }

    pub(super) fn takes(&self, namespace: &String, labels: &Marks, annotations: &Marks) -> bool {
        let has_any = |wanted: &[Mark], own: &Marks| {
            let has = |Mark(key, value): &Mark| {
                own.get(key).is_some_and(|own| value.as_ref().is_none_or(|value| value == own))
            };
            wanted.is_empty() || wanted.iter().any(has)
        };
        (self.namespaces.is_empty() || self.namespaces.contains(namespace))
            && has_any(&self.labels, labels)
            && has_any(&self.annotations, annotations)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_names_read_as_people_type_them() {
        for typed in [" \"a.io/b=On\"\r\n", "a.io/b = 'On'"] {
            assert_eq!(mark(typed), Ok(Mark("a.io/b".into(), Some("On".into()))));
        }
        assert_eq!(
            (mark("app"), name(" 'Node-1' ")),
            (Ok(Mark("app".into(), None)), Ok("node-1".into()))
        );
        assert!(["", "=a", "a!=b", "a=b,c=d", "a in (b)"].map(mark).iter().all(Result::is_err));
        assert!(["", "$(NODE)", "a&b"].map(name).iter().all(Result::is_err));
    }

    #[test]
    fn a_pod_must_match_one_entry_of_each_list() {
        let labels = ["app=minio", "ozone"].map(|it| mark(it).unwrap()).into();
        let choice = Choice { namespaces: vec!["storage".into()], labels, ..Choice::default() };
        let takes = |(namespace, key, value): (&str, &str, &str)| {
            choice.takes(&namespace.into(), &[(key.into(), value.into())].into(), &Marks::new())
        };
        let pods = [
            ("storage", "app", "minio"),
            ("storage", "ozone", "om"),
            ("storage", "app", "db"),
            ("web", "app", "minio"),
        ];
        assert_eq!(pods.map(takes), [true, true, false, false]);
    }
}
