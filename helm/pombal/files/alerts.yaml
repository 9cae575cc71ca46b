# Prometheus rules. They expect the job to be called "pombal".
groups:
  - name: pombal
    rules:
      - alert: PombalMemberDown
        expr: up{job="pombal"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus"
          runbook_url: docs/runbooks.md#a-member-is-down
      - alert: PombalGone
        expr: absent(up{job="pombal"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No member answers Prometheus, so messages are being lost
          runbook_url: docs/runbooks.md#there-is-no-quorum
      - alert: PombalNoLeader
        expr: pombal_cluster_has_leader == 0 or pombal_cluster_voters_reachable * 2 <= pombal_cluster_voters
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no quorum, and refuses reads"
          runbook_url: docs/runbooks.md#there-is-no-quorum
      - alert: PombalVoterUnreachable
        expr: pombal_cluster_voters_reachable < pombal_cluster_voters
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach every voter"
          runbook_url: docs/runbooks.md#a-member-hangs-or-is-cut-off
      - alert: PombalMemberLags
        expr: pombal_cluster_lag_entries > 1000
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is far behind the others"
          runbook_url: docs/runbooks.md#a-disk-is-slow
      - alert: PombalMemberStalled
        expr: pombal_cluster_is_stalled == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not keep up with the log"
          runbook_url: docs/runbooks.md#a-member-hangs-or-is-cut-off
      - alert: PombalMemberMerging
        expr: pombal_cluster_is_merging == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a history that is not the cluster's, and is merging it"
          runbook_url: docs/runbooks.md#a-member-is-merging
      - alert: PombalSettingsDiffer
        expr: pombal_settings_differing > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} finds that members differ in settings that delete, drop or open something"
          runbook_url: docs/runbooks.md#settings-differ
      - alert: PombalManyStreamsDeleted
        expr: pombal_retention_streams_held > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps streams that seem deleted, because so many do"
          runbook_url: docs/runbooks.md#many-streams-seem-deleted
      - alert: PombalErasureOverdue
        expr: pombal_erasure_unscrubbed_seconds > 0.75 * pombal_erasure_within_seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} may not get erased messages off its disk within erasure.within"
          runbook_url: docs/runbooks.md#an-erasure-is-overdue
      - alert: PombalBucketFailing
        expr: pombal_bucket_failing > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use the bucket"
          runbook_url: docs/runbooks.md#the-bucket-fails
      - alert: PombalBackupOld
        expr: pombal_bucket_backup_age_seconds > 300
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has changes that a restore from the bucket would miss"
          runbook_url: docs/runbooks.md#the-bucket-fails
      - alert: PombalBucketErasureOverdue
        expr: pombal_bucket_unscrubbed_seconds > 0.875 * pombal_erasure_within_seconds
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} may not get erased messages out of the bucket within erasure.within"
          runbook_url: docs/runbooks.md#an-erasure-is-overdue
      - alert: PombalBucketObjectsMissing
        expr: pombal_bucket_missing_objects > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} names objects that the bucket lacks"
          runbook_url: docs/runbooks.md#an-object-is-missing-or-damaged
      - alert: PombalColdReadsFailing
        expr: increase(pombal_api_bucket_errors_total[10m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps failing reads of cold messages"
          runbook_url: docs/runbooks.md#an-object-is-missing-or-damaged
      - alert: PombalSpoolDamaged
        expr: increase(pombal_spool_drained_total{outcome="damaged"}[1h]) > 0
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has lost messages to a damaged spool file"
          runbook_url: docs/runbooks.md#a-data-folder-is-damaged
      - alert: PombalSpooling
        expr: pombal_spool_bytes > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} holds messages that it cannot commit"
          runbook_url: docs/runbooks.md#there-is-no-quorum
      - alert: PombalSpoolFull
        expr: increase(pombal_ingest_messages_total{outcome="spool_full"}[10m]) > 0
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is losing messages, because its spool is full"
          runbook_url: docs/runbooks.md#there-is-no-quorum
      - alert: PombalChainUnreachable
        expr: pombal_chain_reachable == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the chain, and refuses private reads"
          runbook_url: docs/runbooks.md#the-chain-is-unreachable
      - alert: PombalSearchIncomplete
        expr: pombal_chain_search_complete == 0
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not know all assignments, so some streams may not be stored"
          runbook_url: docs/runbooks.md#the-search-for-assignments-is-stuck
      - alert: PombalClockWrong
        expr: pombal_clock_offset_seconds != 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a wrong clock"
          runbook_url: docs/runbooks.md#a-clock-is-wrong
      - alert: PombalWaitingForChain
        expr: increase(pombal_ingest_messages_total{outcome="waiting_full"}[10m]) > 0
        for: 0m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops messages that the chain has not been asked about in time"
          runbook_url: docs/runbooks.md#the-rpc-is-too-slow-for-the-load
      - alert: PombalRowsUnverified
        expr: pombal_unverified_rows{state="waiting"} > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves rows that have yet to be judged"
          runbook_url: docs/runbooks.md#rows-stay-unverified
      - alert: PombalRowsUndecidable
        expr: pombal_unverified_rows{state="undecidable"} > 0
        for: 5m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} serves rows that the chain can no longer judge"
          runbook_url: docs/runbooks.md#rows-stay-unverified
      - alert: PombalNotAnnounced
        expr: pombal_overlay_partitions_announced < 0.99 * pombal_overlay_partitions or pombal_overlay_entries_found_ratio < 0.9
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be found by publishers"
          runbook_url: docs/runbooks.md#publishers-cannot-find-a-member
      - alert: PombalDiskLow
        expr: pombal_disk_free_bytes < 2 * pombal_disk_reserve_bytes or predict_linear(pombal_disk_free_bytes[6h], 86400) < 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is running out of disk"
          runbook_url: docs/runbooks.md#a-disk-is-filling-up
      - alert: PombalDiskReserve
        expr: pombal_disk_free_bytes < pombal_disk_reserve_bytes
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is in its disk reserve, and refuses messages"
          runbook_url: docs/runbooks.md#a-disk-is-filling-up
      - alert: PombalOverQuota
        expr: increase(pombal_ingest_messages_total{outcome="over_quota"}[30m]) > 0
        for: 0m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} drops the messages of a stream that is over its quota"
          runbook_url: docs/runbooks.md#a-disk-is-filling-up
      - alert: PombalRetentionFails
        expr: increase(pombal_retention_runs_total{outcome="incomplete"}[30m]) > 0 and on (job, instance) time() - pombal_retention_last_run_timestamp_seconds > 3 * 3600
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} leads, and cannot finish a retention run"
          runbook_url: docs/runbooks.md#the-chain-is-unreachable
      - alert: PombalNoCertificate
        expr: pombal_tls_certificate_missing == 1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no certificate, so nobody can read or publish there"
          runbook_url: docs/runbooks.md#a-member-has-no-certificate
      - alert: PombalCertificateExpires
        expr: pombal_tls_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a certificate that expires within 14 days"
          runbook_url: docs/runbooks.md#a-certificate-is-about-to-expire
