# Add this file to rule_files. docs/failures.md says what each fault looks like.
groups:
  - name: stoke
    rules:
      - alert: StokeMountDown
        expr: stoke_mount_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'The keeper on {{ $labels.instance }} has gone, and the mount with it.'
          description: 'Start it, then restart the readers on that node.'
      - alert: StokeDaemonDown
        expr: up == 0 and on (job, instance) last_over_time(stoke_cache_limit_bytes[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'The daemon on {{ $labels.instance }} does not answer.'
          description: 'Under a keeper, readers wait for it until --daemon-timeout. Its log says why it stopped.'
      - alert: StokeReadsFailing
        expr: increase(stoke_read_errors_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: 'Readers on {{ $labels.instance }} got errors.'
          description: 'The lines "answered EIO" in the log of the keeper or the daemon have the cause.'
      - alert: StokeChecksumFailed
        expr: increase(stoke_checksum_failures_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: 'A file on {{ $labels.instance }} did not match its source.'
          description: 'The log names it. Restart whatever has read it.'
      - alert: StokeCacheDamaged
        expr: increase(stoke_damaged_bytes_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Cached bytes on {{ $labels.instance }} were damaged.'
          description: 'They are fetched again. Check the disk, and what else writes to the cache folder.'
      - alert: StokeDiskSetAside
        expr: stoke_cache_disks_set_aside > 0
        labels: {severity: warning}
        annotations:
          summary: 'A cache disk of {{ $labels.instance }} has failed or gone.'
          description: '`stoke status` names it. Repair or replace it, and restart the daemon.'
      - alert: StokeOriginFailing
        expr: rate(stoke_origin_retries_total[5m]) / rate(stoke_origin_requests_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Over a tenth of the requests of {{ $labels.instance }} fail.'
          description: 'Check the source and the network.'
      - alert: StokeCacheThrashing
        expr: increase(stoke_evicted_bytes_total[1h]) > stoke_cache_limit_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} evicts its whole cache each hour.'
          description: 'Raise --cache-size, or steer replicas with the hint service.'
      - alert: StokeNoNodesReporting
        expr: stoke_hints_nodes == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No node reports to the hint service {{ $labels.instance }}.'
          description: 'The output of stoke status on a node says why.'
