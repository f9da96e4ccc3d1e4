"""A seeded simulation of a whole mesh, which drives the real `mesh` package on a virtual clock.

store        etcd, and the lagging view that each node has of it
sources      the files that models are loaded from
triton       the copies that a node really has
host         a sidecar: registration, its node's step, drains, usage
leader       the planner's loop
traffic      requests, at the node that they enter by
offers       what they meet at a copy: refusals, full queues, broken connections, hostile words
streams      a client's stream, and the order of its replies
world        all of these, and the clock
events       what users do, and what goes wrong
invariants   what must hold at every step
isolation    what must hold however a model misbehaves
convergence  what must hold once the faults have stopped
run          one seed from start to finish

python -m tests.sim --seeds 5000     many seeds
python -m tests.sim --seed 17        one seed, with its transcript
"""
