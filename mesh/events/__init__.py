"""The event log: what becomes an event, who writes it to etcd, and what is dropped.

    What happened                     Who writes it                           Rules
    a user changed a model            the node that took the change, in the   `changes`
                                        same transaction
    the planner decided something,    the planner. Until then, every node     `mesh.plan`
      or a model's trouble began        has it from the model's status
    a node joined, drained or left,   that node, as soon as it reaches etcd   `nodes`
      or lost its server or etcd
    a node's lease lapsed             the planner                             `nodes`

Events are stored in pages, each of one act. A page never changes, and is named by its content, so a
write is safe to repeat. Each act has a budget of its own (`retention`), so that a flood of loads
cannot push out a drain. The planner deletes the pages that are past it. Every node follows the
pages with the rest of its view (`log`), and so can answer while etcd is away.

An event says what has happened, to anyone who may see the model. An audit record adds who asked for
it and from where (`audit`), and also tells of refusals. It travels as a user's event does, but in
pages of its own, because it has other readers and other budgets (`audit_log`).
"""
