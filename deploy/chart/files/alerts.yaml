# Prometheus rules. Each mesh is taken to be one scrape job, as the chart's PodMonitor makes it.
groups:
  - name: triton-mesh
    rules:
      - alert: TritonMeshRequestsFailing
        expr: |
          sum by (job) (rate(triton_mesh_requests_total{code=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL"}[5m]))
            / sum by (job) (rate(triton_mesh_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail."
          description: The dashboard names the models, and `triton-mesh status` says what ails them.

      - alert: TritonMeshRevisionFailing
        expr: |
          sum by (job, model, revision) (rate(triton_mesh_revision_requests_total{outcome="error"}[5m]))
            / sum by (job, model, revision) (rate(triton_mesh_revision_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Revision {{ $labels.revision }} of {{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."
          description: Run `triton-mesh describe` to compare its revisions, and `logs` for the errors.

      - alert: TritonMeshOverloaded
        expr: sum by (job) (rate(triton_mesh_requests_total{code="RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is turning requests away."
          description: The error that callers get names the limit. Add nodes, or raise it.

      - alert: TritonMeshNoPlanner
        # The left side remembers the mesh, so that this fires when every node has vanished too.
        expr: |
          max by (job) (present_over_time(triton_mesh_planner[1h]))
            unless max by (job) (triton_mesh_planner) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no planner, so nothing is loaded or replaced."
          description: etcd is away, or every node is down or draining.

      - alert: TritonMeshEtcdUnreachable
        expr: triton_mesh_etcd_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, or etcd is at its quota."
          description: Loaded models still serve. Stop no node, as its drain would time out. `triton-mesh doctor` gives the cause.

      - alert: TritonMeshTritonDown
        expr: triton_mesh_triton_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The Triton beside {{ $labels.instance }} is down."
          description: The node forwards every request. Its /ready gives the cause.

      - alert: TritonMeshTritonNeedsRestart
        expr: triton_mesh_triton_needs_restart == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The Triton beside {{ $labels.instance }} is stuck in loads or unloads, or has leaked memory."
          description: It serves what it has, and takes no new copies. Delete its pod, which drains it.

      - alert: TritonMeshModelsStuck
        expr: max by (job, state) (triton_mesh_models{state=~"failed|blocked"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Models {{ $labels.state }} in {{ $labels.job }}: {{ $value }}."
          description: Run `triton-mesh status`, then `explain` or `retry` on each.

      - alert: TritonMeshDrainStuck
        # A pod has only its grace period, so this cannot wait long.
        expr: triton_mesh_drain_pending_models > 0
        for: 90s
        labels: {severity: warning}
        annotations:
          summary: "The drain of {{ $labels.instance }} still waits for {{ $value }} models."
          description: They are stranded at the drain timeout. Add a node, or raise the timeout.

      - alert: TritonMeshEvictingOften
        expr: sum by (job) (rate(triton_mesh_decisions_total{act="evict"}[10m])) * 60 > 6
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} evicts {{ $value | humanize }} copies a minute."
          description: The models in use do not fit together, so callers wait for loads. Add memory.

      - alert: TritonMeshEventLoopSlow
        expr: histogram_quantile(0.99, rate(triton_mesh_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sidecar at {{ $labels.instance }} runs {{ $value | humanizeDuration }} late."
          description: A sidecar uses one core. Give it a whole one, or spread callers over more nodes.

      - alert: TritonMeshIllegibleRecords
        expr: max by (job) (triton_mesh_illegible_records) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes of {{ $labels.job }} cannot read {{ $value }} records in etcd."
          description: They are corrupt, or from a later release. Finish the upgrade.
