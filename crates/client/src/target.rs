//! kubectl's flags for the cluster to ask, and as whom.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub struct Target {
    /// The kubeconfig to use [default: KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Act as this user or service account
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// Act as a member of this group; it can be repeated
    #[arg(long, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
}

impl Target {
    pub async fn connect(&self) -> Result<Client> {
        let mut config = self
            .config()
            .await
            .context("cannot find a cluster; set KUBECONFIG, or check `kubectl cluster-info`")?;
        if self.as_user.is_some() {
            config.auth_info.impersonate = self.as_user.clone();
            config.auth_info.impersonate_groups = Some(self.as_group.clone());
        }
        Ok(gpuyard_api::client(config)?)
    }

    async fn config(&self) -> Result<Config> {
        let Self { kubeconfig, context, cluster, user, .. } = self.clone();
        let file = match (kubeconfig, context.as_ref().or(cluster.as_ref()).or(user.as_ref())) {
            (Some(path), _) => Kubeconfig::read_from(path)?,
            (None, Some(_)) => Kubeconfig::read()?,
            // Only this falls back on a pod's own service account.
            (None, None) => return Ok(Config::infer().await?),
        };
        Ok(Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, cluster, user })
            .await?)
    }
}
