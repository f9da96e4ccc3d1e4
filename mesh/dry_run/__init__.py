"""What a drain or an `apply` would do, found by running the shipped rules on a copy of the fleet.

    rehearsal   runs the planner and the nodes' rules on a clock of its own
    forecast    the answer
    reading     finds the answer in a rehearsal
    drains      asks the question of a drain
    applies     asks it of new and changed specs

A dry run is a generator, which yields after each small step and returns its answer. The caller can
therefore share an event loop with it, and give it up. It copies the fleet in its first step.
"""
