//! The operations of Apache Iceberg's REST catalog, from a request's method and path.

use percent_encoding::percent_decode_str;

/// `{}` stands for a namespace, a table or a view, and `*` for any other name.
#[rustfmt::skip]
const OPERATIONS: &[(&str, &[(&str, &str)])] = &[
    ("config", &[("GET", "tables.GetConfig")]),
    ("oauth/tokens", &[("POST", "tables.GetToken")]),
    ("warehouses", &[("GET", "tables.ListWarehouses"), ("POST", "tables.CreateWarehouse")]),
    ("warehouses/*", &[("GET", "tables.GetWarehouse"), ("DELETE", "tables.DeleteWarehouse")]),
    ("tables/rename", &[("POST", "tables.RenameTable")]),
    ("views/rename", &[("POST", "tables.RenameView")]),
    ("transactions/commit", &[("POST", "tables.CommitTransaction")]),
    ("namespaces", &[("GET", "tables.ListNamespaces"), ("POST", "tables.CreateNamespace")]),
    ("namespaces/{}", &[("GET", "tables.LoadNamespaceMetadata"), ("HEAD", "tables.NamespaceExists"), ("DELETE", "tables.DropNamespace")]),
    ("namespaces/{}/properties", &[("POST", "tables.UpdateProperties")]),
    ("namespaces/{}/register", &[("POST", "tables.RegisterTable")]),
    ("namespaces/{}/register-view", &[("POST", "tables.RegisterView")]),
    ("namespaces/{}/tables", &[("GET", "tables.ListTables"), ("POST", "tables.CreateTable")]),
    ("namespaces/{}/tables/{}", &[("GET", "tables.LoadTable"), ("POST", "tables.UpdateTable"), ("HEAD", "tables.TableExists"), ("DELETE", "tables.DropTable")]),
    ("namespaces/{}/tables/{}/credentials", &[("GET", "tables.LoadCredentials")]),
    ("namespaces/{}/tables/{}/metrics", &[("POST", "tables.ReportMetrics")]),
    ("namespaces/{}/tables/{}/plan", &[("POST", "tables.PlanTableScan")]),
    ("namespaces/{}/tables/{}/plan/*", &[("GET", "tables.FetchPlanningResult"), ("DELETE", "tables.CancelPlanning")]),
    ("namespaces/{}/tables/{}/sign", &[("POST", "tables.SignRequest")]),
    ("namespaces/{}/tables/{}/tasks", &[("POST", "tables.FetchScanTasks")]),
    ("namespaces/{}/tables/{}/unregister", &[("POST", "tables.UnregisterTable")]),
    ("namespaces/{}/views", &[("GET", "tables.ListViews"), ("POST", "tables.CreateView")]),
    ("namespaces/{}/views/{}", &[("GET", "tables.LoadView"), ("POST", "tables.ReplaceView"), ("HEAD", "tables.ViewExists"), ("DELETE", "tables.DropView")]),
    ("namespaces/{}/functions", &[("GET", "tables.ListFunctions")]),
    ("namespaces/{}/functions/{}", &[("GET", "tables.LoadFunction")]),
];

#[derive(Debug, PartialEq)]
pub struct Request {
    pub operation: &'static str,
    /// The catalog's prefix, which is usually its warehouse.
    pub warehouse: Option<String>,
    /// `namespace` or `namespace/table`, with dots between the levels of a namespace.
    pub subject: Option<String>,
}

/// Neither start can be an S3 request's: a bucket's name has three letters, and no underscore.
pub fn request(method: &str, path: &str) -> Option<Request> {
    let rest = path.strip_prefix("/_iceberg").unwrap_or(path).strip_prefix("/v1/")?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().replace('\x1f', ".");
    let find = |warehouse: Option<&str>, rest: &str| {
        let fits = |(wanted, part): (&str, &str)| wanted == part || matches!(wanted, "{}" | "*");
        let (shape, names) = OPERATIONS.iter().find(|(shape, _)| {
            shape.split('/').count() == rest.split('/').count()
                && shape.split('/').zip(rest.split('/')).all(fits)
        })?;
        let subject = shape.split('/').zip(rest.split('/')).filter(|(wanted, _)| *wanted == "{}");
        Some(Request {
            operation: names.iter().find(|(known, _)| *known == method)?.1,
            warehouse: warehouse.map(decode),
            subject: subject
                .map(|(_, part)| decode(part))
                .reduce(|outer, inner| format!("{outer}/{inner}")),
        })
    };
    let rest = rest.trim_end_matches('/');
    find(None, rest)
        .or_else(|| rest.split_once('/').and_then(|(warehouse, rest)| find(Some(warehouse), rest)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn operations_are_found_with_and_without_a_prefix() {
        let load = Request {
            operation: "tables.LoadTable",
            warehouse: Some("w".into()),
            subject: Some("a.b/t 1".into()),
        };
        assert_eq!(request("GET", "/_iceberg/v1/w/namespaces/a%1Fb/tables/t%201"), Some(load));
        assert_eq!(request("POST", "/v1/namespaces").unwrap().operation, "tables.CreateNamespace");
        let others =
            [("PUT", "/v1/namespaces"), ("GET", "/v10/config"), ("GET", "/bucket/v1/config")];
        assert!(others.iter().all(|(method, path)| request(method, path).is_none()));
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn a_name_never_comes_from_the_path(path in "/v1/(namespaces/|tables/|%[0-9a-f]{0,2}|é|/){0,6}") {
            prop_assert!(request("GET", &path).is_none_or(|it| it.operation.starts_with("tables.L")));
        }
    }
}
