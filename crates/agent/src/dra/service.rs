//! The gRPC services that the kubelet dials.

use std::{convert::Infallible, future, time::Duration};

use futures::{Stream, stream};
use gpuyard_api::kubelet::{Empty, dra as wire};
use gpuyard_core::{
    container::cdi,
    model::resource::DRA_DRIVER,
    node::state::{ClaimName, NodeState},
};
use k8s_openapi::jiff::Timestamp;
use tokio::time::timeout;
use tonic::{Request, Response, Status, body::Body, codegen::http, server::Grpc};
use tonic_prost::ProstCodec;

use super::claims::Claims;
use crate::{
    Node,
    grpc::{unary, unary_async},
    state,
};

/// The kubelet forgets a device's health after 30 s.
const REPEAT_HEALTH: Duration = Duration::from_secs(10);

pub(super) async fn route(
    claims: Claims,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path() {
        wire::GET_INFO => unary(request, |Empty {}| Ok(info())).await,
        wire::NOTIFY => unary(request, |registered| Ok(log(registered))).await,
        wire::PREPARE => unary_async(request, |asked| prepare(&claims, asked)).await,
        wire::UNPREPARE => unary_async(request, |asked| unprepare(&claims, asked)).await,
        wire::WATCH_HEALTH => {
            let lists = tower::service_fn(|_: Request<Empty>| {
                future::ready(Ok(Response::new(health(&claims.node))))
            });
            Grpc::new(ProstCodec::default()).server_streaming(lists, request).await
        }
        method => Status::unimplemented(method).into_http(),
    })
}

fn info() -> wire::Info {
    wire::Info {
        plugin_type: wire::PLUGIN_TYPE.into(),
        driver: DRA_DRIVER.into(),
        services: wire::SERVICES.map(Into::into).into(),
    }
}

fn log(wire::Registered { error }: wire::Registered) -> Empty {
    match error.is_empty() {
        true => tracing::info!("serving {DRA_DRIVER} to the kubelet"),
        false => tracing::warn!("the kubelet has refused {DRA_DRIVER}: {error}"),
    }
    Empty {}
}

async fn prepare(claims: &Claims, asked: wire::Claims) -> Result<wire::AllPrepared, Status> {
    let mut reply = wire::AllPrepared::default();
    for wire::Claim { namespace, uid, name } in asked.claims {
        let device = |(request, name): (String, String)| wire::Device {
            requests: vec![request],
            pool: claims.node.config.node_name.clone(),
            cdi_ids: vec![format!("{}={}", cdi::CLAIM_KIND, cdi::claim_device(&uid, &name))],
            name,
        };
        let prepared = match claims.prepare(&ClaimName { namespace, name, uid: uid.clone() }).await
        {
            Ok(devices) => wire::Prepared {
                devices: devices.into_iter().map(device).collect(),
                error: String::new(),
            },
            Err(finding) => wire::Prepared { devices: Vec::new(), error: finding.to_string() },
        };
        reply.by_uid.insert(uid, prepared);
    }
    Ok(reply)
}

async fn unprepare(claims: &Claims, asked: wire::Claims) -> Result<wire::AllUnprepared, Status> {
    let mut reply = wire::AllUnprepared::default();
    for wire::Claim { uid, .. } in asked.claims {
        let error = claims.unprepare(&uid).await.err().map(|error| format!("{error:#}"));
        reply.by_uid.insert(uid, wire::Unprepared { error: error.unwrap_or_default() });
    }
    Ok(reply)
}

/// Each list has all devices. One goes at each change, and now and then in between.
fn health(node: &Node) -> impl Stream<Item = Result<wire::HealthList, Status>> + use<> {
    stream::unfold((node.clone(), None), async |(node, last)| {
        let is_news =
            |state: &NodeState| state.is_examined() && Some(state.device_health()) != last;
        _ = timeout(REPEAT_HEALTH, state::until(&mut node.shared.subscribe(), is_news)).await;
        let devices = node.shared.read(NodeState::device_health);
        let health = |(name, is_sound): &(String, bool)| wire::Health {
            device: Some(wire::DeviceName {
                pool: node.config.node_name.clone(),
                name: name.clone(),
            }),
            health: if *is_sound { wire::HEALTHY } else { wire::UNHEALTHY },
            checked_at: Timestamp::now().as_second(),
        };
        let list = wire::HealthList { devices: devices.iter().map(health).collect() };
        Some((Ok(list), (node, Some(devices))))
    })
}
