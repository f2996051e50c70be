# For `[api] auth_strategy = token`. docs/monitoring.md has the lines for the other strategies.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: accel
    scrape_interval: 30s
    authorization:
      # From `accel token create --project monitoring --role service`.
      credentials_file: accel.token
    static_configs:
      # Every API answers for the whole fleet, so one target is enough: the load balancer, if any.
      - targets: ["127.0.0.1:8666"]

  # A series for each held unit. Only the alert AccelCardHeldIdle needs it.
  - job_name: accel-vans
    metrics_path: /metrics/vans
    scrape_interval: 2m
    scrape_timeout: 1m
    authorization:
      credentials_file: accel.token
    static_configs:
      - targets: ["127.0.0.1:8666"]
