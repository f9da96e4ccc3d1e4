"""The acts of events other than the planner's about models, which `mesh.plan.draft` lists."""

from enum import StrEnum


class UserAct(StrEnum):
    CREATE = "create"
    CHANGE = "change"
    DELETE = "delete"
    ROLLBACK = "rollback"
    RETRY = "retry"
    RELOAD = "reload"
    PROMOTE = "promote"
    OWNER = "owner"  # An owner's record was created, changed or deleted.


class NodeAct(StrEnum):
    JOIN = "join"
    LEAVE = "leave"
    LOST = "node-lost"
    BACK = "node-back"
    DRAIN = "drain"
    DRAIN_CANCEL = "drain-cancel"
    DRAIN_DONE = "drain-done"
    DRAIN_TIMEOUT = "drain-timeout"
    SERVER_DOWN = "server-down"
    SERVER_UP = "server-up"
    NEEDS_RESTART = "needs-restart"
    ELECT = "elect"
    ETCD_LOST = "etcd-lost"
    ETCD_BACK = "etcd-back"
    ETCD_REPAIR = "etcd-repair"
