//! Runs a container's health check.

use std::time::{Duration, SystemTime};

use bollard::models::HealthConfig;
use serde_json::json;
use tokio::time::Instant;

use super::container::{Container, Health, Phase};
use super::engine::Engine;
use crate::api::Env;
use crate::util::timestamp;
use crate::wire::StdioMode;

/// These are Docker's defaults.
const INTERVAL: Duration = Duration::from_secs(30);
const START_INTERVAL: Duration = Duration::from_secs(5);
const RETRIES: i64 = 3;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(50);
const MAX_OUTPUT: usize = 4096;

fn check_of(container: &Container) -> Option<(Vec<String>, &HealthConfig)> {
    let config = container.settings.config.healthcheck.as_ref()?;
    let (kind, words) = config.test.as_ref()?.split_first()?;
    match &**kind {
        "CMD" => Some((words.into(), config)),
        "CMD-SHELL" => Some((vec!["/bin/sh".into(), "-c".into(), words.join(" ")], config)),
        _ => None,
    }
}

pub fn initial(container: &Container) -> Option<Health> {
    check_of(container).map(|_| Health { status: "starting", failures: 0, latest: None })
}

/// Checks the container for as long as this is polled. The check passes the gate once for each run.
pub async fn watch(engine: &Engine, container: &Container) {
    let Some((arguments, config)) = check_of(container) else { return };
    let time = |nanos: Option<i64>, usual| {
        nanos
            .and_then(|nanos| u64::try_from(nanos).ok())
            .filter(|nanos| *nanos > 0)
            .map_or(usual, Duration::from_nanos)
    };
    let command = || {
        container.command(
            arguments.clone(),
            &Env::default(),
            StdioMode::Closed,
            container.default_user.clone(),
        )
    };
    let admitted = engine.admit_program(container, &command()).await.map(drop);
    let (began, mut was_healthy) = (Instant::now(), false);
    loop {
        let is_starting = !was_healthy && began.elapsed() < time(config.start_period, Duration::ZERO);
        let pause = if is_starting {
            time(config.start_interval, START_INTERVAL)
        } else {
            time(config.interval, INTERVAL)
        };
        tokio::time::sleep(pause.max(SHORTEST_INTERVAL)).await;
        if container.status().phase != Phase::Running || engine.head.lifecycle.is_paused() {
            continue;
        }
        let start = SystemTime::now();
        let run = async {
            admitted.clone()?;
            container
                .sidecar()
                .guest
                .run_internal_command(command(), Vec::new(), time(config.timeout, INTERVAL))
                .await
        };
        let (exit_code, output) = match run.await {
            Ok(report) => {
                let output =
                    Vec::from_iter(report.stdout.head.into_iter().chain(report.stderr.head).take(MAX_OUTPUT));
                (report.exit_code.unwrap_or(-1), String::from_utf8_lossy(&output).into())
            }
            Err(error) => (-1, error.message),
        };
        was_healthy |= exit_code == 0;
        let Some(before) = container.status().health else { return };
        let failures = if exit_code == 0 { 0 } else { before.failures + i64::from(!is_starting) };
        let status = match exit_code {
            0 => "healthy",
            _ if failures >= config.retries.filter(|retries| *retries > 0).unwrap_or(RETRIES) => "unhealthy",
            _ => before.status,
        };
        let latest = Some(
            json!({"Start": timestamp(start), "End": timestamp(SystemTime::now()), "ExitCode": exit_code, "Output": output}),
        );
        container.status.send_modify(|whole| whole.health = Some(Health { status, failures, latest }));
        if status != before.status {
            engine.announce(container, &format!("health_status: {status}"));
        }
    }
}
