"""Long answers, which drive the shipped rule for moves and check what their callers would see.

They meet all that happens to the simulated copies, but put no load on them and have dice of their
own. A seed therefore takes the same course with or without them.
"""

import random
from functools import partial
from itertools import accumulate

from mesh.state import CopyState, Phase
from mesh.traffic.moves import Kind, Move, MovedRequest, Moves, Transcript, remaining
from mesh.traffic.request import EntryNode, Fail, Head, Request, Wait
from mesh.traffic.routing import Holder
from tests.sim.traffic import MAX_WAIT_S
from tests.sim.violation import Violation

OF_MOVES = "of moves"
_AT_ONCE = 2


class Generations:
    def __init__(self, world, seed):
        self.world, self.rng = world, random.Random(f"generations {seed}")
        self._running, self._nodes = [], {}

    def tick(self):
        world, rng = self.world, self.rng
        self._running = [each for each in self._running if each.tick()]
        if len(self._running) < _AT_ONCE and not world.healed and rng.random() < 0.2:
            hosts, models = world.running(), list(world.store.fleet.specs)
            if hosts and models:
                host = rng.choice(hosts)
                self._running.append(Generation(self, host, rng.choice(models)))

    def node_of(self, host):
        if host.front not in self._nodes:
            route_of = partial(self.world.core.route, fleet := host.view.fleet)
            self._nodes[host.front] = EntryNode(
                host.id, fleet, route_of, self.rng.random, MAX_WAIT_S
            )
        return self._nodes[host.front]


class Generation:
    """Its model has one thing to say, and says it on from wherever its prompt has got to."""

    def __init__(self, all_of_them, host, model):
        self._world, self._rng = world, rng = all_of_them.world, all_of_them.rng
        self._host, self._front, self._model = host, host.front, model
        self._node = all_of_them.node_of(host)
        self._tokens = [f"{number:03} " for number in range(rng.randint(5, 60))]
        self._sampling = {"max_tokens": rng.randint(5, 60)}
        self._is_streamed, self._is_guided = rng.random() < 0.8, rng.random() < 0.15
        self._is_deadly = rng.random() < 0.05  # Every copy fails as soon as it has the prompt.
        self._held = rng.choice([0, 0, 3, 9])  # The characters that its engine holds back.
        self._moves, self._written = Moves(self._node, model), None
        self._seen, self._revisions, self._copies, self._deaths = "", set(), 0, 0
        self._at = None  # The copy that has it: its holder, host, sidecar and model in Triton.
        self._request = Request(self._node, model, b"", lambda _: Head())
        self._effect = self._request.start(world.now)

    def tick(self):
        """Returns whether it goes on."""
        if not self._host.running or self._host.front is not self._front:
            return False  # Its caller has gone with its entry node.
        if self._at:
            return self._go_on()
        now = self._world.now
        if isinstance(self._effect, Wait):
            self._effect = self._request.resume(now)
        while isinstance(self._effect, Holder) and not self._enter(self._effect):
            self._effect = self._request.refused("no such copy", True, (), now)
        if isinstance(self._effect, Fail):
            self._world.seen["move that finds no copy"] += self._copies > 0
        return not isinstance(self._effect, Fail)

    def _enter(self, holder):
        peer, slot = self._world.hosts[holder.node], (self._model, holder.revision)
        copy = peer.held.get(slot) if peer.running else None
        if not (copy and copy.state is CopyState.READY and peer.triton.ready(slot)):
            return False
        self._at, self._copies = (
            (holder, peer, peer.front, peer.triton.ready(slot)),
            self._copies + 1,
        )
        if self._copies > 4:
            raise Violation(OF_MOVES, f"a generation of {self._model} moves a fourth time")
        if self._deaths > 1 and self._is_deadly:
            raise Violation(OF_MOVES, f"a deadly prompt for {self._model} reaches a third copy")
        if self._seen and self._is_guided:
            raise Violation(OF_MOVES, f"a guided answer of {self._model} moves after its start")
        self._written = self._written or Transcript(self._held)
        given = len(self._written.text)  # Its prompt ends with this much of the text.
        ends = [end for end in accumulate(map(len, self._tokens)) if end > given]
        self._ends = ends[: remaining(self._sampling, self._written.tokens)["max_tokens"]]
        self._shown_to = given
        return True

    def _go_on(self):
        holder, peer, front, model = self._at
        is_there = peer.running and peer.front is front and peer.triton.ready(model.slot) is model
        if not is_there or model.hung or self._is_deadly or self._rng.random() < 0.03:
            return self._interrupted(holder, broke=not model.hung)
        end = self._ends.pop(0)
        start, self._shown_to = (
            self._shown_to,
            max(end - self._held * bool(self._ends), self._shown_to),
        )
        self._written.add(text := "".join(self._tokens)[start : self._shown_to], 1)
        if self._is_streamed and text:
            self._seen += text
            self._revisions.add(holder.revision)
        if len(self._revisions) > 1:
            raise Violation(OF_MOVES, f"an answer of {self._model} is from {self._revisions}")
        if not self._ends:
            self._check_end()
        return bool(self._ends)

    def _interrupted(self, holder, broke):
        world, known = self._world, self._node.fleet.nodes.get(holder.node)
        self._request.end()
        self._at = None
        self._deaths = 0 if known and known.phase is Phase.DRAINED else self._deaths + 1
        kind = Kind(self._is_streamed, self._is_guided)
        move = self._moves.interrupted(holder, "it failed", broke, self._written, kind, world.now)
        if not isinstance(move, Move):
            world.seen["move that is refused"] += 1
            return False
        if not move.revision:
            self._written = None
        self._request = MovedRequest(self._node, self._model, None, move)
        self._effect = self._request.start(world.now)
        return True

    def _check_end(self):
        self._request.end()
        self._world.seen["generation that ends after a move"] += self._copies > 1
        tokens = self._tokens[: self._sampling["max_tokens"]]
        text = self._seen if self._is_streamed else self._written.text.decode()
        if (text, self._written.tokens) != ("".join(tokens), len(tokens)):
            said = f"{text!r} in {self._written.tokens} tokens"
            raise Violation(OF_MOVES, f"{self._model} answers {said}, and not {tokens}")
