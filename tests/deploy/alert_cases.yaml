# For `promtool test rules`. Each case lists every alert that fires, so none may fire beside it.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - name: a quick drain and the callers' own mistakes wake nobody
    interval: 1m
    input_series:
      - {series: 'triton_mesh_planner{job="m", instance="a"}', values: 1x5 0 stale}
      - {series: 'triton_mesh_planner{job="m", instance="b"}', values: 0x5 1x20}
      - {series: 'triton_mesh_drain_pending_models{job="m", instance="a"}', values: 0x5 4 stale}
      - {series: 'triton_mesh_requests_total{job="m", code="OK"}', values: 0+600x20}
      - {series: 'triton_mesh_requests_total{job="m", code="NOT_FOUND"}', values: 0+600x20}
      - {series: 'triton_mesh_requests_total{job="m", code="UNAVAILABLE"}', values: 0x20}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}

  - name: a mesh whose nodes have all vanished has no planner
    interval: 1m
    input_series:
      - {series: 'triton_mesh_planner{job="m", instance="a"}', values: 1x5 stale}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TritonMeshNoPlanner"}', value: 1}

  - name: each lasting fault fires its alert, and a fact that all nodes report fires once
    interval: 1m
    input_series:
      - {series: 'triton_mesh_requests_total{job="m", code="OK"}', values: 0+600x30}
      - {series: 'triton_mesh_requests_total{job="m", code="UNAVAILABLE"}', values: 0+30x30}
      - {series: 'triton_mesh_requests_total{job="m", code="RESOURCE_EXHAUSTED"}', values: 0+5x30}
      - {series: 'triton_mesh_etcd_up{job="m", instance="a"}', values: 0x30}
      - {series: 'triton_mesh_triton_up{job="m", instance="a"}', values: 0x30}
      - {series: 'triton_mesh_triton_needs_restart{job="m", instance="b"}', values: 1x30}
      - {series: 'triton_mesh_models{job="m", instance="a", state="failed"}', values: 2x30}
      - {series: 'triton_mesh_models{job="m", instance="b", state="failed"}', values: 2x30}
      - {series: 'triton_mesh_drain_pending_models{job="m", instance="a"}', values: 3x30}
      - {series: 'triton_mesh_decisions_total{job="m", act="evict"}', values: 0+20x30}
      - {series: 'triton_mesh_event_loop_lag_seconds_bucket{job="m", le="0.1"}', values: 0+90x30}
      - {series: 'triton_mesh_event_loop_lag_seconds_bucket{job="m", le="0.5"}', values: 0+100x30}
      - {series: 'triton_mesh_event_loop_lag_seconds_bucket{job="m", le="+Inf"}', values: 0+100x30}
      - {series: 'triton_mesh_illegible_records{job="m", instance="a"}', values: 1x30}
      - {series: 'triton_mesh_revision_requests_total{job="m", model="x", revision="r", outcome="ok"}', values: 0+70x30}
      - {series: 'triton_mesh_revision_requests_total{job="m", model="x", revision="r", outcome="error"}', values: 0+30x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TritonMeshRequestsFailing"}', value: 1}
          - {labels: '{alertname="TritonMeshOverloaded"}', value: 1}
          - {labels: '{alertname="TritonMeshEtcdUnreachable"}', value: 1}
          - {labels: '{alertname="TritonMeshTritonDown"}', value: 1}
          - {labels: '{alertname="TritonMeshTritonNeedsRestart"}', value: 1}
          - {labels: '{alertname="TritonMeshModelsStuck"}', value: 1}
          - {labels: '{alertname="TritonMeshDrainStuck"}', value: 1}
          - {labels: '{alertname="TritonMeshEvictingOften"}', value: 1}
          - {labels: '{alertname="TritonMeshEventLoopSlow"}', value: 1}
          - {labels: '{alertname="TritonMeshIllegibleRecords"}', value: 1}
          - {labels: '{alertname="TritonMeshRevisionFailing"}', value: 1}
