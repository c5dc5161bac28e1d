global:
  scrape_interval: 15s

scrape_configs:
  - job_name: packcall
    static_configs:
      - targets: ["replica-1:9464", "replica-2:9464"]
