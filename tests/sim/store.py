"""etcd as the mesh uses it: versioned keys, a log to watch, leases and one election."""

from mesh.fleet import Fleet, Kind, key_of

_PAGE = 5
LEASED = (Kind.NODE, Kind.COPY, Kind.USAGE, Kind.FINDING)


class Store:
    def __init__(self):
        self.records = {}
        self.versions = {}
        self.log = []  # Of (time, changes). A revision is a length of this list.
        self.fleet = Fleet()  # The view that nobody has: one without lag.
        self.leader = None  # The `Leader` that holds the election key.

    @property
    def revision(self):
        return len(self.log)

    def write(self, changes, now):
        self.log.append((now, changes))
        for key, record in changes:
            if record is None:
                self.records.pop(key, None)
            else:
                self.records[key] = record
        _stamp(self.versions, changes, self.revision)
        self.fleet.apply(changes, now)

    def put(self, record, now):
        self.write([(key_of(record), record)], now)

    def revoke(self, node, now):
        """End a node's lease: all that it wrote goes in one revision."""
        if keys := [key for key in self.records if key.node == node and key.kind in LEASED]:
            self.write([(key, None) for key in keys], now)
        if self.leader and self.leader.host.id == node:
            self.leader = None

    def unchanged(self, seen):
        return all(self.versions.get(key, 0) == version for key, version in seen.items())


class View:
    """One list, then a watch that runs `lag_s` behind."""

    def __init__(self, store, now):
        self.store = store
        self.fleet = Fleet(since=now)
        self.fleet.apply(store.records.items(), now)
        self.versions = dict(store.versions)
        self.revision = store.revision
        self.lag_s = 0.0

    @property
    def current(self):
        return self.revision == self.store.revision

    def catch_up(self, now):
        """Returns what each revision touched."""
        log, touched = self.store.log, []
        while self.revision < len(log) and log[self.revision][0] <= now - self.lag_s:
            changes = log[self.revision][1]
            self.revision += 1
            _stamp(self.versions, changes, self.revision)
            touched.append(self.fleet.apply(changes, now))
        return touched

    def list_again(self, now):
        """As after a compaction: all that differs, by key and in pages, and then all that has gone.
        Yields what each page touched, while the view is part old and part new."""
        store = self.store
        changed = sorted(k for k, at in store.versions.items() if self.versions.get(k) != at)
        gone = self.versions.keys() - store.versions.keys()
        pages = [changed[start : start + _PAGE] for start in range(0, len(changed), _PAGE)]
        pages += [[key] for key in sorted(gone, key=lambda key: (key.kind is not Kind.NODE, key))]
        self.versions, self.revision = dict(store.versions), store.revision
        for page in pages:
            yield self.fleet.apply([(key, store.records.get(key)) for key in page], now)
        self.fleet.since = now


def _stamp(versions, changes, revision):
    for key, record in changes:
        if record is None:
            versions.pop(key, None)
        else:
            versions[key] = revision
