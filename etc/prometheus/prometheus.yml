# For `[api] auth_strategy = token`. See docs/guides/monitoring.md.
#
# With `keystone`, give the scraper a role that can do nothing else. Set the policy rules
# accel:metrics:get and accel:metrics:all_projects to role:monitoring, give a user that role on any
# project, and run `openstack application credential create prometheus` as that user. Then replace
# each `authorization` below with this, and Prometheus fetches and renews its own tokens:
#
#   oauth2:
#     client_id: APPLICATION_CREDENTIAL_ID
#     client_secret_file: accel.secret
#     token_url: https://keystone.example:5000/v3/OS-OAUTH2/token
#
# With `noauth`, use `http_headers` to send `X-Roles: service` and any `X-Project-Id`. That needs
# Prometheus 2.55, on the API's machine.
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
