"""A reward that mostly waits is called as soon as its episodes have ended, while the others are still sampled."""

from rlhf.rewards.conventions import Case, TrainerState
from rlhf.rewards.reward import Reward, StartedCall
from rlhf.utils.daemon_executor import DaemonExecutor


class EarlyCalls:
    """Which episodes share a call follows from their indices, and not from when they end."""

    def __init__(self, reward: Reward, count: int, state: TrainerState) -> None:
        self._reward = reward
        self._count = count
        self._state = state
        self._size = reward.batch_size(count)
        self._arrived: dict[int, dict[int, Case | None]] = {}  # by the first index of their call, and then their own
        self._started: dict[int, StartedCall] = {}
        self._threads = DaemonExecutor(reward.concurrency)

    def add(self, index: int, case: Case | None) -> None:
        """None stands for an episode that is not scored."""
        first = index - index % self._size
        arrived = self._arrived.setdefault(first, {})
        arrived[index] = case
        if len(arrived) == min(self._size, self._count - first):
            cases = [case for _, case in sorted(arrived.items()) if case is not None]
            if cases:
                future = self._threads.submit(self._reward.score_batch, cases, self._state)
                self._started[first] = StartedCall(cases, future)

    def started(self) -> list[StartedCall]:
        """Once every episode has been added, these calls hold all the cases, in order."""
        return [self._started[first] for first in sorted(self._started)]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
