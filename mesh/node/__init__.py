"""The node: a state machine for one sidecar's copies, its memory, its drain and its restarts.

A driver tells `machine.NodeMachine` of events by calling its methods, and then calls `advance` with
the time. That returns `effects`: records to publish, and work to start or stop. The end of that
work is the next event. Nothing here waits, reads a clock or does I/O, so the sidecar
(`sidecar.node`) and the simulator (`tests.sim`) run the same code.

The life of a copy, as the planner sees it:

    staging ─▶ loading ─▶ ready ─▶ unloading ─▶ forgotten
       └──────────┴───────────────────▲ └─▶ failed ─▶ forgotten, once the planner has seen that

The rules, and the module that has each:

- `orders`: A copy loads on the planner's order, once it fits and a load slot is free. It unloads on
  an order or after a failure, never because an order is missing.
- `lifecycle`: A load is published before Triton begins it, in case it kills the node. An unload
  waits for open sequences and requests. Triton can cancel neither a load nor an unload, so one that
  passes its deadline is *stuck*: the copy is reported gone, and its memory is withheld.
- `requests`, `sequences`: Only a ready copy admits a request. A copy that is unloading still takes
  the later steps of its open sequences.
- `fair_queue`, `window`: If the mesh has owners, a saturated copy's backlog waits outside Triton,
  and enters by each caller's use. The request path drives these two by itself.
- `memory_watch`, `capacity`: Memory that is stuck, or that no copy accounts for, comes off the
  node's capacity. If it is too much, the node asks for a new Triton.
- `growth_watch`: A copy that keeps growing is named, with its true size. On the planner's order it
  is *renewed*: it stays ready while Triton starts its processes anew.
- `stall_watch`, `examiner`: A copy that stops answering is reported, and its requests are failed.
- `orphans`: So are the requests that a decoupled model's process leaves behind when it dies.
- `engines`: Language models load and unload one at a time on a GPU. One whose processes have shrunk
  is asked whether its engine lives.
- `departure`: A drain hands off every copy before the node exits or has its Triton restarted.
- `meter`, `usage`: Each model's usage is published, within this node's share of etcd's writes.
- `inspections`: The sources that the planner asks about are read a few at a time.
- `machine`: When Triton dies, all its copies fail together, with what the node saw of the cause.
  The copies that a Triton already has when it answers are adopted.

Times named `now` or `*_at` are on a monotonic clock. Only those in records are since the epoch.
"""
