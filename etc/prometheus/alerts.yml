# Examples; set the thresholds to suit the site. Every API gives the same figures, so the rules
# take their maximum and never their sum. A site with several fleets adds its label to each `by`.
groups:
  - name: accel
    rules:
      - alert: AccelDown
        expr: absent(up{job="accel"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No API gives metrics. Check accel-api, its database and the scraper's token.

      - alert: AccelAllHostsSilent
        expr: max(accel_hosts{state="silent"}) > 0 and max(accel_hosts{state="up"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No host takes binds. Check the conductor and the broker.

      - alert: AccelHostSilent
        expr: max by (host) (accel_host_silent_seconds) > 300 and on () max(accel_hosts{state="up"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "Host {{ $labels.host }} is silent. Check its agent, or drain it."

      - alert: AccelHostCloned
        expr: max by (host) (accel_host_clones) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Two machines are called {{ $labels.host }}. See `accel host show`."

      - alert: AccelDevicesUnusable
        expr: max by (state) (accel_devices{state=~"faulty|missing"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} devices are {{ $labels.state }}. See `accel fleet`."

      - alert: AccelUnitsLost
        expr: max(accel_vans{state="Lost"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} bound units are gone from their hardware. See `accel audit`."

      - alert: AccelUnitsStuck
        expr: max by (state) (accel_vans{state=~"Quarantined|Withheld"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} released units are {{ $labels.state }}. See `accel audit`."

      - alert: AccelCapacityLow
        expr: >-
          max by (resource_class, type) (accel_free_units)
          / max by (resource_class, type) (accel_capacity_units) < 0.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Less than a tenth of {{ $labels.resource_class }} {{ $labels.type }} is free."

      - alert: AccelBindsFailing
        expr: max by (reason) (increase(accel_bind_failures_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "Binds fail after their claim, for the reason {{ $labels.reason }}."

      - alert: AccelBindsRefused
        expr: max by (reason) (increase(accel_bind_refusals_total{reason!="over_quota"}[15m])) > 10
        labels: {severity: info}
        annotations:
          summary: "Binds are refused, for the reason {{ $labels.reason }}. See `accel explain`."

      - alert: AccelBindsSlow
        expr: >-
          histogram_quantile(0.9, max by (stage, le)
          (rate(accel_bind_stage_seconds_bucket{stage!="driver"}[15m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One bind in ten spends over 10 s in the stage {{ $labels.stage }}."

      - alert: AccelBacklogOld
        expr: max by (queue) (accel_backlog_oldest_seconds{queue!="cleanings"}) > 120
        labels: {severity: warning}
        annotations:
          summary: "The queue {{ $labels.queue }} has work that is over two minutes old."

      # Erasing a disk may take hours.
      - alert: AccelCleaningSlow
        expr: max(accel_backlog_oldest_seconds{queue="cleanings"}) > 4 * 3600
        labels: {severity: warning}
        annotations:
          summary: A released unit has awaited cleaning for four hours. See `accel fleet`.

      - alert: AccelPlacementBehind
        expr: max(accel_backlog{queue="placement"}) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Placement is behind on {{ $value }} deployables. See the conductor's log."

      - alert: AccelQuotaRefusals
        expr: max(increase(accel_bind_refusals_total{reason="over_quota"}[15m])) > 10
        labels: {severity: info}
        annotations:
          summary: Binds are refused by their projects' quotas. See `accel quota list`.

      # After a lowered quota or an evacuation, as neither takes a unit away.
      - alert: AccelProjectOverQuota
        expr: >-
          max by (project, key) (accel_project_held)
          > max by (project, key) (accel_project_limit) + 0.01
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Project {{ $labels.project }} holds {{ $value }} {{ $labels.key }}, over its quota."

      - alert: AccelLeasesOverdue
        expr: max(accel_overdue_leases) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} bindings are kept beyond their lease. See `accel fleet`."

      - alert: AccelQueueSlow
        expr: max(accel_queue_oldest_seconds) > 4 * 3600
        labels: {severity: info}
        annotations:
          summary: A binding has been queued for four hours. See `accel fleet`.

      - alert: AccelVanScrapeFailing
        expr: max(up{job="accel-vans"}) == 0 and max(up{job="accel"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: /metrics/vans cannot be scraped, so idle cards go unseen. Check the job's timeout.

      # It needs the job accel-vans, and dcgm-exporter on the host or in the guest. That names a MIG
      # slice by its GPU's UUID and GPU_I_ID, and has only the first of these two metrics for it.
      # Older GPUs have only the second.
      - alert: AccelCardHeldIdle
        expr: >-
          max by (van, instance_uuid, project, host, UUID, GPU_I_ID) (accel_van_info{UUID!=""})
          and on (UUID, GPU_I_ID)
          max by (UUID, GPU_I_ID) (
            max_over_time(DCGM_FI_PROF_GR_ENGINE_ACTIVE[10m])
            or max_over_time(DCGM_FI_DEV_GPU_UTIL[10m]) / 100
          ) < 0.01
        for: 2h
        labels: {severity: info}
        annotations:
          summary: >-
            Instance {{ $labels.instance_uuid }} of project {{ $labels.project }} has left its GPU
            on {{ $labels.host }} idle for two hours.
