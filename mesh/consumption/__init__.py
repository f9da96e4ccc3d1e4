"""What owners have consumed: requests, tokens and reserved memory. `triton-mesh usage` shows it.

A request is counted at the node that it entered by, and memory at the node that holds the copy.
Figures move through three places, and each figure is counted in exactly one of them:

    Place     Holds                                            Module
    outbox    a node's numbered batches, in its memory         `outbox`
    batches   those that it has written to etcd                `totals`
    totals    the whole mesh's sums for each day and month     `totals`

The rules:

- A batch is written in one transaction with its run's cursor, which holds the batch's number. A
  batch that the cursor has reached is never written again, so a retry or a late write adds nothing.
- A node has one outbox for calls and one for memory, each with a cursor and a pace of its own.
- Any node may fold batches into totals. Each total notes the etcd revision of the last batch that
  it has, and ignores batches up to there. A batch is deleted once all of its totals have it.
- A fold sets aside a key that it cannot read. A reader of that period is told of the key.
- A reader asks the nodes for their outboxes, and then reads etcd as of one revision. It adds the
  totals, the batches that those lack, and the outboxes' batches that are past their cursors.

`lines` has the figures' form, `periods` the calendar, `report` who sees what, and `series` the
metrics' labels.
"""
