"""Tasks that run one at a time, and stop wherever the seed says. There are no threads."""

import random
from collections import Counter
from contextlib import contextmanager

from greenlet import getcurrent, greenlet


class Crash(BaseException):
    """Unwinds a task whose process has died. No `except Exception` can catch it."""


class Violation(BaseException):
    """A broken promise. It too must get past the services' own handlers."""

    def __init__(self, promise, what):
        super().__init__(f"promise {promise}: {what}")
        self.promise = promise


class Task(greenlet):
    def __init__(self, service, name, work, card):
        super().__init__(work)
        self.service, self.name, self.card = service, name, card
        self.can_go_on = lambda: True
        self.killed = False
        self.message = None
        """That it handles, if it is a conductor's."""


class TaskLocal:
    """As `threading.local`, for Pecan's current request."""

    def __getattribute__(self, name):
        return getattr(getcurrent(), name)

    def __setattr__(self, name, value):
        setattr(getcurrent(), name, value)

    def __delattr__(self, name):
        delattr(getcurrent(), name)


class Scheduler:
    def __init__(self, seed, say=None):
        self.random = random.Random(seed)
        self.seconds = 0.0
        self.steps = 0
        self.tasks = []
        self.counts, self.crashes = Counter(), Counter()
        self.preemption = 0.0
        self._say = say

    def note(self, text):
        if self._say:
            self._say(f"{self.steps:4} {self.seconds:6g}s  {text}")

    def count(self, fault, detail=""):
        self.counts[fault] += 1
        self.note(f"FAULT {fault}: {detail}")

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        options = list(options)
        return self.random.choice(options) if options else None

    def choose(self, options):
        """Take one action. Each option is a weight, an action, and what it may act on."""
        weights, choices = zip(*((w, (a, s)) for w, a, s in options if s), strict=True)
        action, subjects = self.random.choices(choices, weights)[0]
        action(self.pick(subjects))

    @contextmanager
    def preempting(self, probability):
        usual, self.preemption = self.preemption, probability
        try:
            yield
        finally:
            self.preemption = usual

    def spawn(self, service, name, work, card=None):
        self.tasks.append(task := Task(service, name, work, card))
        return task

    def runnable(self):
        return [task for task in self.tasks if task.can_go_on()]

    def resume(self, task):
        self.note(f"{task.service} {'goes on with' if task else 'begins'} {task.name}")
        try:
            task.switch()
        finally:
            if task.dead:
                self.tasks.remove(task)

    def pause(self, likelihood=1.0):
        """A point at which others may run, and at which this task's process may die."""
        if self._task() and self.chance(self.preemption * likelihood):
            getcurrent().parent.switch()

    def wait(self, until):
        task = self._task()
        while not until():
            task.can_go_on = until
            task.parent.switch()
            task.can_go_on = lambda: True

    def kill(self, *services):
        self.crashes.update(services)
        for task in [each for each in self.tasks if each.service in services]:
            self.tasks.remove(task)
            task.killed = True
            try:
                task.throw(Crash)
            except Crash:
                self.note(f"{task.service} dies in {task.name}")

    def close(self):
        self.kill(*(task.service for task in self.tasks))

    def _task(self):
        task = getcurrent()
        if not isinstance(task, Task):
            return None
        if task.killed:
            raise Crash  # A dead process runs no `finally`.
        return task
