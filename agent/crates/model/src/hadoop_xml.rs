//! Reads the properties of a Hadoop configuration file, such as `ozone-site.xml`.

use serde::Deserialize;

#[derive(Deserialize)]
struct Configuration {
    #[serde(default, rename = "$value")]
    children: Vec<Child>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Child {
    Property(Property),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
pub struct Property {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

/// In the file's order. In Hadoop, the last definition of a name wins.
pub fn properties(text: &str) -> Result<Vec<Property>, quick_xml::DeError> {
    let Configuration { children } = quick_xml::de::from_str(text.trim_start())?;
    let property = |child| match child {
        Child::Property(property) => Some(property),
        Child::Other => None,
    };
    Ok(children.into_iter().filter_map(property).collect())
}
