"""What every check raises."""


class Violation(AssertionError):
    def __init__(self, invariant, what):
        super().__init__(f"invariant {invariant}: {what}")
        self.invariant = invariant
