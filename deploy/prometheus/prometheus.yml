# Scrapes a gateway on this machine. From the repository's root:
#   prometheus --config.file=deploy/prometheus/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each replica, however many workers it has. Don't scrape through a load balancer.
  - job_name: draftgate
    static_configs:
      - targets: ["127.0.0.1:8000"]
