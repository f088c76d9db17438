//! Asks the API server whether the bearer of a token may read a page, as for the kubelet's metrics.

use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SelfSubjectAccessReview};
use kube::{Api, api::PostParams, config::AuthInfo};

/// The question is put with that very token, so gpuyard needs no right to review others' tokens.
pub async fn may_get(token: String, path: String) -> kube::Result<bool> {
    let auth_info = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
    let mut config = crate::config().await?;
    config.auth_info = auth_info;
    let mut review = SelfSubjectAccessReview::default();
    review.spec.non_resource_attributes =
        Some(NonResourceAttributes { path: Some(path), verb: Some("get".into()) });
    let reviews = Api::<SelfSubjectAccessReview>::all(crate::client(config)?);
    match reviews.create(&PostParams::default(), &review).await {
        Err(kube::Error::Api(refusal)) if matches!(refusal.code, 401 | 403) => Ok(false),
        outcome => Ok(outcome?.status.is_some_and(|status| status.allowed)),
    }
}
