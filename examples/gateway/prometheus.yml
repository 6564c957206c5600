scrape_configs:
  - job_name: seamtap
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:8802"]
