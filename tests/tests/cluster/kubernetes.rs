//! Peers from a real Kubernetes API server. There are no pods: the test writes the endpoints.

use anyhow::Result;
use borehole_tests::{
    hosts::{kubernetes::Kubernetes, network::Network},
    process::{bystander, turn, wait_for},
    service::Service,
    tools,
};
use serde_json::json;

#[test]
fn peers_follow_the_endpoints_of_a_service_and_stay_while_the_api_server_is_away() -> Result<()> {
    let _turn = turn();
    tools::etcd().and(tools::kubernetes("kube-apiserver"))?;
    let (network, process) = (Network::start(&["node1"])?, bystander()?);
    let (kubernetes, account) = (Kubernetes::start()?, tempfile::tempdir()?);
    let flags = format!(
        "--pid {} --peer-listen :4319 --peer-secret {}",
        process.pid(),
        network.secret().display()
    );
    let _other = Service::start_in(&network.nodes[0].wrapper, tempfile::tempdir()?, &flags, &[])?;
    let pod = kubernetes.as_pod(account.path())?;
    let arguments = format!("{flags} --peer k8s:default/borehole");
    let mut agent = Service::start_in(&pod, tempfile::tempdir()?, &arguments, &[])?;
    agent
        .agent
        .0
        .wait_until("it was refused", |it| it.stderr().contains("may list endpointslices"))?;

    let rule = json!({ "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list"] });
    kubernetes.allow(Some("default"), rule)?;
    let slice = json!({
        "metadata": { "name": "borehole-1", "labels": { "kubernetes.io/service-name": "borehole" } },
        "addressType": "IPv4",
        "endpoints": [{ "addresses": ["10.9.0.1"] }, { "addresses": ["10.9.0.254"] }],
    });
    kubernetes.ask(
        "POST",
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices",
        &slice,
    )?;
    let has_the_other =
        |agent: &Service| Ok(agent.ask("status")?.contains("\npeers\n  10.9.0.1:4319: joined\n\n"));
    wait_for("the other agent", || has_the_other(&agent).map(|has: bool| has.then_some(())))?;

    drop(kubernetes);
    agent.agent.0.wait_until("it missed the API server", |it| {
        it.stderr().matches("cannot list").count() > 1
    })?;
    assert!(has_the_other(&agent)?);
    Ok(())
}
