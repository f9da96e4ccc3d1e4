"""Every decision of the mesh, as pure functions.

Nothing here touches a network, a disk, a clock or a random source. Time and jitter are
arguments, and what should happen comes back as data with its reason.

    spec, state, fleet    what is known
    planner.plan          what the elected node writes for one model
    node.step             what a node does about its assignments
    drain.advance         how a node leaves
    routing.choices       where a request goes
"""
