rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j", instance="gone"}', values: 1x9 0x60}
      - {series: 'stoke_cache_limit_bytes{job="j", instance="gone"}', values: 100x9}
      - {series: 'up{job="j", instance="not-stoke"}', values: 0x70}
      - {series: 'stoke_mount_up{instance="well"}', values: 1x70}
      - {series: 'stoke_read_errors_total{instance="well"}', values: 3x70}
      - {series: 'stoke_origin_requests_total{instance="well"}', values: 0x70}
      - {series: 'stoke_origin_retries_total{instance="well"}', values: 0x70}
      - {series: 'stoke_mount_up{instance="ill"}', values: 0x70}
      - {series: 'stoke_read_errors_total{instance="ill"}', values: 0+1x70}
      - {series: 'stoke_checksum_failures_total{instance="ill"}', values: 0x9 1x60}
      - {series: 'stoke_damaged_bytes_total{instance="ill"}', values: 0x9 1x60}
      - {series: 'stoke_origin_requests_total{instance="ill"}', values: 0+10x70}
      - {series: 'stoke_origin_retries_total{instance="ill"}', values: 0+5x70}
      - {series: 'stoke_evicted_bytes_total{instance="ill"}', values: 0+50x70}
      - {series: 'stoke_cache_limit_bytes{instance="ill"}', values: 100x70}
      - {series: 'stoke_hints_nodes{instance="ill"}', values: 0x70}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{instance="ill"}', value: 7}, {labels: '{instance="gone"}', value: 1}]
