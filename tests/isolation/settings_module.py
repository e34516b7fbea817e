"""A module of the user's, whose globals test_variables.py reaches from outside."""


class Counter:
    count = 0

    def step(self):
        self.count += 1
        return self.count


counter, worker = Counter(), None


def step():
    return counter.step()
