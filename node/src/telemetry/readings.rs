//! This process's metrics, read back for the status page.

use metrics_exporter_prometheus::PrometheusHandle;

pub struct Readings(String);

impl Readings {
    pub fn take(metrics: &PrometheusHandle) -> Readings {
        Readings(metrics.render())
    }

    /// The sum of a metric's series, whatever their labels.
    pub fn sum(&self, name: &str) -> f64 {
        let series = self.0.lines().filter_map(|line| line.strip_prefix(name));
        let whole = series.filter(|rest| rest.starts_with([' ', '{']));
        whole.filter_map(|rest| rest.rsplit(' ').next()?.parse::<f64>().ok()).fold(0.0, |sum, value| sum + value)
    }
}
