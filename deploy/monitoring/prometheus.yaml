global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: pombal
    static_configs:
      # Each member's admin.listen.
      - targets: ["127.0.0.1:7401"]
