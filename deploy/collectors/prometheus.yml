# Scrapes node_exporter and dcgm-exporter, and passes on what Tailwatch reads.
# With a Prometheus of your own, copy only `remote_write`.

global:
  scrape_interval: 10s

scrape_configs:
  # Each file lists addresses under the names that the cabling has: [{"targets": ["node01:9100", "node02:9100"]}]
  - job_name: node
    file_sd_configs: [{files: [targets/node.json]}]
  - job_name: dcgm
    file_sd_configs: [{files: [targets/dcgm.json]}]

remote_write:
  - url: http://tailwatch:8480/api/v1/write
    authorization: {credentials_file: tailwatch-ingest-token}
    write_relabel_configs:
      - source_labels: [__name__]
        action: keep
        regex: node_(infiniband|ethtool|network)_.+|node_(uname|os|dmi)_info|DCGM_FI_.+|(amd_)?gpu_.+|infiniband_.+|sonic_.+
    queue_config:
      # Each request is one commit, so a few large ones cost far less than many small ones.
      max_samples_per_send: 20000
      capacity: 60000
      max_shards: 4
      batch_send_deadline: 5s
      max_backoff: 30s
    metadata_config: {send: false}
