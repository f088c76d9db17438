//! Makes and renews the webhook's certificate.
//!
//! The Secret holds three self-signed ones, and the API server trusts them all: the one being served,
//! its successor and its predecessor. So a renewal never has a moment in which either side is behind.

use std::{convert::Infallible, fmt::Debug, time::Duration};

use anyhow::{Context, Result};
use gpuyard_api::error_text;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
    jiff::{SignedDuration, Timestamp, tz::TimeZone},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::{warnings::COMPONENT, watch::follow};

const KEY: &str = "certificates.json";
const FORMAT: u32 = 1;
const DAY: SignedDuration = SignedDuration::from_hours(24);
const RENEW_AFTER_DAYS: i32 = 90;
const VALID_FOR_DAYS: i32 = 365;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Pair {
    certificate: String,
    key: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// When `next` was made.
    renewed: Timestamp,
    previous: String,
    current: Pair,
    next: Pair,
}

impl Pair {
    fn new(host: &str, now: Timestamp) -> Result<Self> {
        let date = |time: Timestamp| {
            let date = time.to_zoned(TimeZone::UTC).date();
            rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
        };
        let (mut params, key) =
            (rcgen::CertificateParams::new([host.to_owned()])?, rcgen::KeyPair::generate()?);
        // A day early, for clocks that differ.
        (params.not_before, params.not_after) = (date(now - DAY), date(now + DAY * VALID_FOR_DAYS));
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    fn acceptor(&self) -> Result<TlsAcceptor> {
        gpuyard_http::acceptor(self.certificate.as_bytes(), self.key.as_bytes())
    }
}

/// What the Secret should hold now.
fn renew(stored: Option<Stored>, host: &str, now: Timestamp) -> Result<Stored> {
    let age = |stored: &Stored| now.duration_since(stored.renewed);
    let (previous, current) = match stored {
        Some(stored) if age(&stored) < DAY * RENEW_AFTER_DAYS => return Ok(stored),
        Some(stored) if age(&stored) < DAY * (VALID_FOR_DAYS - 2 * RENEW_AFTER_DAYS) => {
            (stored.current.certificate, stored.next)
        }
        // The first start, or one after a very long time.
        _ => (String::new(), Pair::new(host, now)?),
    };
    Ok(Stored { version: FORMAT, renewed: now, previous, current, next: Pair::new(host, now)? })
}

/// The chart makes the Secret and the webhook's configuration, without these contents.
pub(crate) async fn keep(
    client: Client,
    name: &str,
    identity: watch::Sender<Option<TlsAcceptor>>,
) -> Infallible {
    let host = format!("{name}.{}.svc", client.default_namespace());
    let (secrets, webhooks, checks) =
        (Api::default_namespaced(client.clone()), Api::all(client.clone()), Api::all(client));
    let (named, changed) = (format!("metadata.name={name}"), Notify::new());
    let reconcile_for_ever = async {
        let mut served = None;
        loop {
            let outcome = reconcile(&secrets, &webhooks, &checks, name, &host, &mut served)
                .await
                .map(|acceptor| identity.send_replace(Some(acceptor)));
            let again_in = outcome
                .inspect_err(|error| match error.downcast_ref() {
                    // Another replica has written first, and the next round takes its certificate.
                    Some(kube::Error::Api(status)) if status.is_conflict() => {}
                    _ => tracing::warn!(
                        "cannot keep the webhook's certificate: {}",
                        error_text(&**error)
                    ),
                })
                .map_or(1, |_| 3600);
            _ = timeout(Duration::from_secs(again_in), changed.notified()).await;
        }
    };
    tokio::select! {
        never = reconcile_for_ever => never,
        never = follow(secrets.clone(), &named, Secret::name_any, |_| changed.notify_one()) => never,
        never = follow(webhooks.clone(), &named, MutatingWebhookConfiguration::name_any, |_| changed.notify_one()) => never,
        never = follow(checks.clone(), &named, ValidatingWebhookConfiguration::name_any, |_| changed.notify_one()) => never,
    }
}

/// All writes are conditional, so of two replicas one wins and the other reads its result. `served` is what
/// the Secret last had.
async fn reconcile(
    secrets: &Api<Secret>,
    webhooks: &Api<MutatingWebhookConfiguration>,
    checks: &Api<ValidatingWebhookConfiguration>,
    name: &str,
    host: &str,
    served: &mut Option<Stored>,
) -> Result<TlsAcceptor> {
    let configuration = webhooks.get(name).await?;
    let secret = match secrets.get_opt(name).await? {
        Some(secret) => secret,
        None => recreate(secrets, &configuration, served.as_ref()).await?,
    };
    let found: Option<Stored> =
        secret.data.as_ref().and_then(|data| serde_json::from_slice(&data.get(KEY)?.0).ok());
    let stored = renew(found.clone(), host, Timestamp::now())?;
    if found.as_ref() != Some(&stored) {
        let patch = json!({ "metadata": { "resourceVersion": secret.resource_version() }, "data": { KEY: ByteString(serde_json::to_vec(&stored)?) } });
        secrets.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        tracing::info!("renewed the webhook's certificate");
    }

    let bundle = ByteString(
        [&*stored.previous, &stored.current.certificate, &stored.next.certificate].concat().into(),
    );
    // This one goes first, since the other marks the pods that must pass it.
    if let Some(check) = checks.get_opt(name).await? {
        trust(checks, &check, &bundle).await?;
    }
    trust(webhooks, &configuration, &bundle).await?;
    served.insert(stored).current.acceptor()
}

/// Gives the bundle to each webhook of a configuration of either kind.
async fn trust<K>(api: &Api<K>, configuration: &K, bundle: &ByteString) -> kube::Result<()>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    let (found, bundle) = (json!(configuration), json!(bundle));
    let webhooks = found["webhooks"].as_array().into_iter().flatten();
    let stale = webhooks.filter(|webhook| webhook["clientConfig"]["caBundle"] != bundle);
    let stale =
        Vec::from_iter(stale.map(
            |webhook| json!({ "name": webhook["name"], "clientConfig": { "caBundle": bundle } }),
        ));
    if !stale.is_empty() {
        let patch = json!({ "metadata": { "resourceVersion": configuration.resource_version() }, "webhooks": stale });
        api.patch(&configuration.name_any(), &PatchParams::default(), &Patch::Strategic(patch))
            .await?;
    }
    Ok(())
}

/// An apply needs the right to create only that name. The metadata lets Helm take the Secret for its own,
/// and has it deleted with the rest if it comes back during an uninstall.
async fn recreate(
    secrets: &Api<Secret>,
    configuration: &MutatingWebhookConfiguration,
    served: Option<&Stored>,
) -> Result<Secret> {
    let (name, mut annotations) = (configuration.name_any(), configuration.annotations().clone());
    annotations.retain(|key, _| key.starts_with("meta.helm.sh/"));
    let owners = Vec::from_iter(configuration.owner_ref(&()));
    let metadata = json!({ "name": name, "labels": configuration.labels(), "annotations": annotations, "ownerReferences": owners });
    let mut secret = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata });
    if let Some(served) = served {
        secret["data"][KEY] = json!(ByteString(serde_json::to_vec(served)?));
    }
    let patch = Patch::Apply(secret);
    tracing::warn!("the webhook's Secret has been deleted; making it again");
    secrets
        .patch(&name, &PatchParams::apply(COMPONENT), &patch)
        .await
        .context("cannot make its Secret again")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_of_the_last_release_is_served_on() {
        let secret: Secret =
            serde_json::from_str(include_str!("../../e2e/released/0.2.0/secret.json")).unwrap();
        let stored: Stored = serde_json::from_slice(&secret.data.unwrap()[KEY].0).unwrap();
        assert_eq!(renew(Some(stored.clone()), "host", stored.renewed + DAY).unwrap(), stored);
        stored.current.acceptor().unwrap();
    }

    #[test]
    fn a_renewal_serves_only_what_was_trusted_before() {
        let after = |stored: &Stored, days: i32| {
            renew(Some(stored.clone()), "host", stored.renewed + DAY * days).unwrap()
        };
        let first = renew(None, "host", Timestamp::now()).unwrap();
        assert_eq!(after(&first, 89), first);

        let second = after(&first, 90);
        assert_eq!((&second.previous, &second.current), (&first.current.certificate, &first.next));
        assert_ne!(after(&first, 400).current, first.next, "it has expired");
        second.current.acceptor().unwrap();
    }
}
