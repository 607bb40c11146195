//! The file that names each tenant's access keys: `acme = ["KEY1", "KEY2"]`.

use std::path::Path;

use borehole_model::{text, usage::Tenants};
use toml::{Table, Value};

use super::{
    ConfigError,
    file::{line_at, read_text},
};

const FORM: &str = r#"write a line for each tenant, as acme = ["ACCESS_KEY", "ANOTHER_KEY"]"#;

pub fn read_tenants(path: &Path) -> Result<Tenants, ConfigError> {
    parse(&read_text(path)?)
        .map_err(|problem| ConfigError(format!("{}: {problem}", path.display())))
}

fn parse(text: &str) -> Result<Tenants, String> {
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        format!("line {line}: {}; {FORM}", error.message().trim())
    })?;
    if let Some(Value::Table(inner)) = table.get("tenants").filter(|_| table.len() == 1) {
        table = inner.clone();
    }
    let mut tenants = Tenants::default();
    for (tenant, keys) in &table {
        for key in keys.as_array().map_or(std::slice::from_ref(keys), Vec::as_slice) {
            let key = key
                .as_str()
                .ok_or_else(|| format!("{tenant:?} has a key that is not in quotes; {FORM}"))?;
            if let Some(other) = tenants.0.insert(text::unquote(key).into(), tenant.trim().into())
                && other != tenant.trim()
            {
                return Err(format!(
                    "{other:?} and {tenant:?} have the same access key; remove it from one"
                ));
            }
        }
    }
    Ok(tenants)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_tenant_has_one_key_or_several() {
        for heading in ["", "[tenants]\n"] {
            let tenants = parse(&format!("{heading}acme = ['A', ' B ']\n'Big Co' = 'C'")).unwrap();
            let found = ["A", "B", "C", "D"].map(|key| tenants.of(key));
            assert_eq!(found, [Some("acme"), Some("acme"), Some("Big Co"), None]);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        for (text, words) in [
            ("a = 'K'\nb = KEY", "line 2"),
            ("a = 7", "not in quotes"),
            ("a = 'K'\nb = ['K']", "the same access key"),
        ] {
            let problem = parse(text).unwrap_err();
            assert!(problem.contains(words), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]

        #[test]
        fn any_text_gives_tenants_or_a_fix(text in "[a-c=\\[\\]'\",\n ]{0,30}") {
            prop_assert!(parse(&text).err().is_none_or(|problem| problem.contains("; ")));
        }
    }
}
