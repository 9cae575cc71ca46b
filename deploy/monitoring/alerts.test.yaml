# For `promtool test rules`. In each case the member "ill" must raise the alert, and "well" must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="pombal", instance="well"}', values: 1+0x300 }
      - { series: 'up{job="pombal", instance="ill"}', values: 0+0x300 }
    alert_rule_test:
      - alertname: PombalMemberDown
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill does not answer Prometheus"
              runbook_url: docs/runbooks.md#a-member-is-down
  - interval: 1m
    input_series:
      - { series: 'pombal_cluster_has_leader{job="pombal", instance="well"}', values: 1+0x300 }
      - { series: 'pombal_cluster_has_leader{job="pombal", instance="ill"}', values: 0+0x300 }
    alert_rule_test:
      - alertname: PombalNoLeader
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill has no quorum, and refuses reads"
              runbook_url: docs/runbooks.md#there-is-no-quorum
  - interval: 1m
    input_series:
      - { series: 'pombal_cluster_voters{job="pombal", instance="well"}', values: 3+0x300 }
      - { series: 'pombal_cluster_voters{job="pombal", instance="ill"}', values: 3+0x300 }
      - { series: 'pombal_cluster_voters_reachable{job="pombal", instance="well"}', values: 3+0x300 }
      - { series: 'pombal_cluster_voters_reachable{job="pombal", instance="ill"}', values: 2+0x300 }
    alert_rule_test:
      - alertname: PombalVoterUnreachable
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill cannot reach every voter"
              runbook_url: docs/runbooks.md#a-member-hangs-or-is-cut-off
  - interval: 1m
    input_series:
      - { series: 'pombal_cluster_lag_entries{job="pombal", instance="well"}', values: 20+0x300 }
      - { series: 'pombal_cluster_lag_entries{job="pombal", instance="ill"}', values: 5000+0x300 }
    alert_rule_test:
      - alertname: PombalMemberLags
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill is far behind the others"
              runbook_url: docs/runbooks.md#a-disk-is-slow
  - interval: 1m
    input_series:
      - { series: 'pombal_spool_bytes{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_spool_bytes{job="pombal", instance="ill"}', values: 900+0x300 }
    alert_rule_test:
      - alertname: PombalSpooling
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill holds messages that it cannot commit"
              runbook_url: docs/runbooks.md#there-is-no-quorum
  - interval: 1m
    input_series:
      - { series: 'pombal_ingest_messages_total{job="pombal", instance="well", outcome="spool_full"}', values: 7+0x300 }
      - { series: 'pombal_ingest_messages_total{job="pombal", instance="ill", outcome="spool_full"}', values: 0+1x300 }
    alert_rule_test:
      - alertname: PombalSpoolFull
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical, outcome: spool_full }
            exp_annotations:
              summary: "ill is losing messages, because its spool is full"
              runbook_url: docs/runbooks.md#there-is-no-quorum
  - interval: 1m
    input_series:
      - { series: 'pombal_chain_reachable{job="pombal", instance="well"}', values: 1+0x300 }
      - { series: 'pombal_chain_reachable{job="pombal", instance="ill"}', values: 0+0x300 }
    alert_rule_test:
      - alertname: PombalChainUnreachable
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill cannot reach the chain, and refuses private reads"
              runbook_url: docs/runbooks.md#the-chain-is-unreachable
  - interval: 1m
    input_series:
      - { series: 'pombal_overlay_partitions{job="pombal", instance="well"}', values: 1000+0x300 }
      - { series: 'pombal_overlay_partitions{job="pombal", instance="ill"}', values: 1000+0x300 }
      - { series: 'pombal_overlay_partitions_announced{job="pombal", instance="well"}', values: 995+0x300 }
      - { series: 'pombal_overlay_partitions_announced{job="pombal", instance="ill"}', values: 900+0x300 }
    alert_rule_test:
      - alertname: PombalNotAnnounced
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill cannot be found by publishers"
              runbook_url: docs/runbooks.md#publishers-cannot-find-a-member
  - interval: 1m
    input_series:
      - { series: 'pombal_disk_reserve_bytes{job="pombal", instance="well"}', values: 100+0x300 }
      - { series: 'pombal_disk_reserve_bytes{job="pombal", instance="ill"}', values: 100+0x300 }
      - { series: 'pombal_disk_free_bytes{job="pombal", instance="well"}', values: 900+0x300 }
      - { series: 'pombal_disk_free_bytes{job="pombal", instance="ill"}', values: 150+0x300 }
    alert_rule_test:
      - alertname: PombalDiskLow
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill is running out of disk"
              runbook_url: docs/runbooks.md#a-disk-is-filling-up
  - interval: 1m
    input_series:
      - { series: 'pombal_disk_reserve_bytes{job="pombal", instance="well"}', values: 100+0x300 }
      - { series: 'pombal_disk_reserve_bytes{job="pombal", instance="ill"}', values: 100+0x300 }
      - { series: 'pombal_disk_free_bytes{job="pombal", instance="well"}', values: 150+0x300 }
      - { series: 'pombal_disk_free_bytes{job="pombal", instance="ill"}', values: 99+0x300 }
    alert_rule_test:
      - alertname: PombalDiskReserve
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill is in its disk reserve, and refuses messages"
              runbook_url: docs/runbooks.md#a-disk-is-filling-up
  - interval: 1m
    input_series:
      - { series: 'pombal_ingest_messages_total{job="pombal", instance="well", outcome="over_quota"}', values: 7+0x300 }
      - { series: 'pombal_ingest_messages_total{job="pombal", instance="ill", outcome="over_quota"}', values: 0+1x300 }
    alert_rule_test:
      - alertname: PombalOverQuota
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: info, outcome: over_quota }
            exp_annotations:
              summary: "ill drops the messages of a stream that is over its quota"
              runbook_url: docs/runbooks.md#a-disk-is-filling-up
  - interval: 1m
    input_series:
      - { series: 'pombal_retention_runs_total{job="pombal", instance="well", outcome="incomplete"}', values: 0+1x300 }
      - { series: 'pombal_retention_runs_total{job="pombal", instance="ill", outcome="incomplete"}', values: 0+1x300 }
      - { series: 'pombal_retention_last_run_timestamp_seconds{job="pombal", instance="well"}', values: 0+60x300 }
      - { series: 'pombal_retention_last_run_timestamp_seconds{job="pombal", instance="ill"}', values: 0+0x300 }
    alert_rule_test:
      - alertname: PombalRetentionFails
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning, outcome: incomplete }
            exp_annotations:
              summary: "ill leads, and cannot finish a retention run"
              runbook_url: docs/runbooks.md#the-chain-is-unreachable
  - interval: 1m
    input_series:
      - { series: 'pombal_tls_certificate_expiry_timestamp_seconds{job="pombal", instance="well"}', values: 9000000+0x300 }
      - { series: 'pombal_tls_certificate_expiry_timestamp_seconds{job="pombal", instance="ill"}', values: 900000+0x300 }
    alert_rule_test:
      - alertname: PombalCertificateExpires
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill has a certificate that expires within 14 days"
              runbook_url: docs/runbooks.md#a-certificate-is-about-to-expire
  - interval: 1m
    input_series:
      - { series: 'pombal_tls_certificate_missing{job="pombal", instance="well"}', values: 1 1 0+0x20 }
      - { series: 'pombal_tls_certificate_missing{job="pombal", instance="ill"}', values: 1+0x22 }
    alert_rule_test:
      - alertname: PombalNoCertificate
        eval_time: 1m
      - alertname: PombalNoCertificate
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill has no certificate, so nobody can read or publish there"
              runbook_url: docs/runbooks.md#a-member-has-no-certificate
  - interval: 1m
    input_series:
      - { series: 'up{job="pombal", instance="gone"}', values: 1+0x10 stale }
    alert_rule_test:
      - alertname: PombalGone
        eval_time: 10m
      - alertname: PombalGone
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No member answers Prometheus, so messages are being lost
              runbook_url: docs/runbooks.md#there-is-no-quorum
  - interval: 1m
    input_series:
      - { series: 'pombal_chain_search_complete{job="pombal", instance="well"}', values: 1+0x300 }
      - { series: 'pombal_chain_search_complete{job="pombal", instance="ill"}', values: 0+0x300 }
    alert_rule_test:
      - alertname: PombalSearchIncomplete
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill does not know all assignments, so some streams may not be stored"
              runbook_url: docs/runbooks.md#the-search-for-assignments-is-stuck
  - interval: 1m
    input_series:
      - { series: 'pombal_clock_offset_seconds{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_clock_offset_seconds{job="pombal", instance="ill"}', values: 90+0x300 }
    alert_rule_test:
      - alertname: PombalClockWrong
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill has a wrong clock"
              runbook_url: docs/runbooks.md#a-clock-is-wrong
  - interval: 1m
    input_series:
      - { series: 'pombal_ingest_messages_total{outcome="waiting_full", job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_ingest_messages_total{outcome="waiting_full", job="pombal", instance="ill"}', values: 0+5x300 }
    alert_rule_test:
      - alertname: PombalWaitingForChain
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, outcome: waiting_full, severity: warning }
            exp_annotations:
              summary: "ill drops messages that the chain has not been asked about in time"
              runbook_url: docs/runbooks.md#the-rpc-is-too-slow-for-the-load
  - interval: 1m
    input_series:
      - { series: 'pombal_unverified_rows{state="waiting", job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_unverified_rows{state="waiting", job="pombal", instance="ill"}', values: 7+0x300 }
    alert_rule_test:
      - alertname: PombalRowsUnverified
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, state: waiting, severity: warning }
            exp_annotations:
              summary: "ill serves rows that have yet to be judged"
              runbook_url: docs/runbooks.md#rows-stay-unverified
  - interval: 1m
    input_series:
      - { series: 'pombal_unverified_rows{state="undecidable", job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_unverified_rows{state="undecidable", job="pombal", instance="ill"}', values: 7+0x300 }
    alert_rule_test:
      - alertname: PombalRowsUndecidable
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, state: undecidable, severity: info }
            exp_annotations:
              summary: "ill serves rows that the chain can no longer judge"
              runbook_url: docs/runbooks.md#rows-stay-unverified
  - interval: 1m
    input_series:
      - { series: 'pombal_cluster_is_stalled{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_cluster_is_stalled{job="pombal", instance="ill"}', values: 1+0x300 }
    alert_rule_test:
      - alertname: PombalMemberStalled
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill does not keep up with the log"
              runbook_url: docs/runbooks.md#a-member-hangs-or-is-cut-off
  - interval: 1m
    input_series:
      - { series: 'pombal_cluster_is_merging{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_cluster_is_merging{job="pombal", instance="ill"}', values: 1+0x300 }
    alert_rule_test:
      - alertname: PombalMemberMerging
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill has a history that is not the cluster's, and is merging it"
              runbook_url: docs/runbooks.md#a-member-is-merging
  - interval: 1m
    input_series:
      - { series: 'pombal_settings_differing{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_settings_differing{job="pombal", instance="ill"}', values: 1+0x300 }
    alert_rule_test:
      - alertname: PombalSettingsDiffer
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill finds that members differ in settings that delete, drop or open something"
              runbook_url: docs/runbooks.md#settings-differ
  - interval: 1m
    input_series:
      - { series: 'pombal_retention_streams_held{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_retention_streams_held{job="pombal", instance="ill"}', values: 3+0x300 }
    alert_rule_test:
      - alertname: PombalManyStreamsDeleted
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill keeps streams that seem deleted, because so many do"
              runbook_url: docs/runbooks.md#many-streams-seem-deleted
  - interval: 1m
    input_series:
      - { series: 'pombal_erasure_within_seconds{job="pombal", instance="well"}', values: 86400+0x300 }
      - { series: 'pombal_erasure_within_seconds{job="pombal", instance="ill"}', values: 86400+0x300 }
      - { series: 'pombal_erasure_unscrubbed_seconds{job="pombal", instance="well"}', values: 30000+60x300 }
      - { series: 'pombal_erasure_unscrubbed_seconds{job="pombal", instance="ill"}', values: 50000+60x300 }
    alert_rule_test:
      - alertname: PombalErasureOverdue
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill may not get erased messages off its disk within erasure.within"
              runbook_url: docs/runbooks.md#an-erasure-is-overdue
  - interval: 1m
    input_series:
      - { series: 'pombal_spool_drained_total{job="pombal", instance="well", outcome="damaged"}', values: 5+0x300 }
      - { series: 'pombal_spool_drained_total{job="pombal", instance="ill", outcome="damaged"}', values: 0+1x300 }
    alert_rule_test:
      - alertname: PombalSpoolDamaged
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, outcome: damaged, severity: warning }
            exp_annotations:
              summary: "ill has lost messages to a damaged spool file"
              runbook_url: docs/runbooks.md#a-data-folder-is-damaged
  - interval: 1m
    input_series:
      - { series: 'pombal_bucket_failing{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_bucket_failing{job="pombal", instance="ill"}', values: 1+0x300 }
    alert_rule_test:
      - alertname: PombalBucketFailing
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill cannot use the bucket"
              runbook_url: docs/runbooks.md#the-bucket-fails
  - interval: 1m
    input_series:
      - { series: 'pombal_bucket_backup_age_seconds{job="pombal", instance="well"}', values: 4+0x300 }
      - { series: 'pombal_bucket_backup_age_seconds{job="pombal", instance="ill"}', values: 0+60x300 }
    alert_rule_test:
      - alertname: PombalBackupOld
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill has changes that a restore from the bucket would miss"
              runbook_url: docs/runbooks.md#the-bucket-fails
  - interval: 1m
    input_series:
      - { series: 'pombal_erasure_within_seconds{job="pombal", instance="well"}', values: 86400+0x300 }
      - { series: 'pombal_erasure_within_seconds{job="pombal", instance="ill"}', values: 86400+0x300 }
      - { series: 'pombal_bucket_unscrubbed_seconds{job="pombal", instance="well"}', values: 50000+60x300 }
      - { series: 'pombal_bucket_unscrubbed_seconds{job="pombal", instance="ill"}', values: 60000+60x300 }
    alert_rule_test:
      - alertname: PombalBucketErasureOverdue
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill may not get erased messages out of the bucket within erasure.within"
              runbook_url: docs/runbooks.md#an-erasure-is-overdue
  - interval: 1m
    input_series:
      - { series: 'pombal_bucket_missing_objects{job="pombal", instance="well"}', values: 0+0x300 }
      - { series: 'pombal_bucket_missing_objects{job="pombal", instance="ill"}', values: 2+0x300 }
    alert_rule_test:
      - alertname: PombalBucketObjectsMissing
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: critical }
            exp_annotations:
              summary: "ill names objects that the bucket lacks"
              runbook_url: docs/runbooks.md#an-object-is-missing-or-damaged
  - interval: 1m
    input_series:
      - { series: 'pombal_api_bucket_errors_total{job="pombal", instance="well"}', values: 5+0x300 }
      - { series: 'pombal_api_bucket_errors_total{job="pombal", instance="ill"}', values: 0+1x300 }
    alert_rule_test:
      - alertname: PombalColdReadsFailing
        eval_time: 5h
        exp_alerts:
          - exp_labels: { job: pombal, instance: ill, severity: warning }
            exp_annotations:
              summary: "ill keeps failing reads of cold messages"
              runbook_url: docs/runbooks.md#an-object-is-missing-or-damaged
