//! This process's metrics, read back for the status page.

use metrics_exporter_prometheus::PrometheusHandle;

pub struct Readings(String);

impl Readings {
    pub fn take(metrics: &PrometheusHandle) -> Readings {
        Readings(metrics.render())
    }

    /// The sum of the series that start with `prefix`, which is a name and perhaps the start of its labels.
    pub fn sum(&self, prefix: &str) -> f64 {
        let series = self.0.lines().filter_map(|line| line.strip_prefix(prefix));
        let whole = series.filter(|rest| prefix.contains('{') || rest.starts_with([' ', '{']));
        whole.filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok()).fold(0.0, |sum, value| sum + value)
    }
}
