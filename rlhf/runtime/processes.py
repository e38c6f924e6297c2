"""`Runtime` hides whether a run has one rank or many: it holds the device, the precision and the collectives."""

import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from accelerate.utils import gather_object
from torch import Tensor

from rlhf.config.runtime import RuntimeSettings
from rlhf.errors import TrainingError, UsageError, brief, mark_printer, should_print
from rlhf.runtime import hardware, interrupts, launch, memory
from rlhf.runtime.watchdog import Watchdog, watchdog
from rlhf.utils.row_splitting import consecutive_shares

Item = TypeVar("Item")

BUCKET_ELEMENTS = 2**24


class Runtime:
    """Every rank must call the collective methods in the same order, whatever its own data."""

    def __init__(self, settings: RuntimeSettings, device: torch.device | None = None) -> None:
        """`device` is for a process that runs alone, on one GPU of several."""
        device_type = device.type if device else hardware.choose_device_type(settings.device)
        state = launch.connect(device_type)
        self.rank: int = state.process_index
        self.world_size: int = state.num_processes
        self.local_size = hardware.local_world_size()
        self.on_one_machine = self.world_size == self.local_size
        self.device: torch.device = device or (state.device if device_type == "cuda" else torch.device(device_type))
        if device and device_type == "cuda":
            torch.cuda.set_device(device.index or 0)
        hardware.disable_cudnn_attention()
        self.sharded = torch.distributed.is_initialized() and hardware.launcher_flag("ACCELERATE_USE_FSDP")
        self.precision = hardware.choose_precision(settings.precision, self.device)
        self.dtype = hardware.DTYPES[self.precision]
        self._watchdog = watchdog() if self.world_size > 1 else Watchdog(0, {})
        if device_type == "cpu":
            torch.set_num_threads(hardware.choose_threads(settings.cpu_threads))

    def __str__(self) -> str:
        text = self.device.type
        if text == "cpu":
            text += f" × {torch.get_num_threads()}"
        if self.world_size > 1:
            text = f"{self.world_size} {'sharded' if self.sharded else 'replicated'} processes, {text}"
        return f"{text}, {self.precision}"

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the loading of a run's models in this. It tunes the allocator, and explains an out-of-memory error."""
        if self.device.type == "cpu":
            hardware.keep_freed_memory(False)
        try:
            with memory.advice("load"):
                yield
        finally:
            if self.device.type == "cpu":
                hardware.keep_freed_memory(True)

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.device, self.dtype)

    def local_share(
        self, items: Sequence[Item], cost: Callable[[Item], int], group: Callable[[Item], int] = lambda _: 0
    ) -> Sequence[Item]:
        """This rank's shard, of about equal cost. The shards, joined in rank order, are the items in their order.

        Neighbours of one `group` stay together, unless that unbalances the shards.
        """
        return items[consecutive_shares(list(map(cost, items)), list(map(group, items)), self.world_size)[self.rank]]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Wrap code with collectives in this. If a rank fails or dies inside, all exit, and one prints the cause."""
        with self._watchdog.watching():
            try:
                yield
            except Exception as error:
                if self.world_size == 1 or should_print(error) is not None:
                    raise
                death, is_printer = self._watchdog.report_failure()
                if death:
                    raise mark_printer(TrainingError(death), is_printer) from error
                mark_printer(error, is_printer)
                raise

    def gather(self, work: Callable[[], Item]) -> list[Item]:
        """Collective: returns every rank's result of `work`, in rank order. If it raises on one, it raises on all.

        The work must not itself call a collective.
        """
        results, error = self._exchange(work)
        if error is not None:
            raise error
        return results

    def attempt(self, work: Callable[[], Item]) -> list[Item]:
        """Collective: a cancellable `gather`, for work that changes nothing that a checkpoint holds.

        A signal, or an exception on another rank, cancels it. The run can then be saved: see `stopped_cleanly`.
        """
        self._watchdog.attempts += 1
        number = self._watchdog.attempts

        def cancellable_work() -> Item:
            try:
                return interrupts.interruptibly(work, lambda: self._watchdog.cancelled == number)
            except BaseException:
                self._watchdog.cancel(number)
                raise

        results, error = self._exchange(cancellable_work)
        if error is not None:
            vars(error)["rlhf_stopped_cleanly"] = True
            raise error
        return results

    def attempt_locally(self, work: Callable[[], Item]) -> Item:
        """Collective: `attempt`, but each process keeps its own result, which is not sent to the others."""
        results: list[Item] = []
        self.attempt(lambda: results.append(work()))
        return results[0]

    def stop_if_asked(self, error: BaseException | None = None) -> None:
        """Collective: raise on every process if one has had a signal, or gives an error."""

        def raise_it() -> None:
            if error:
                raise error

        self.attempt(raise_it)

    @staticmethod
    def stopped_cleanly(error: BaseException) -> bool:
        """Whether every rank has raised, at a point where the run's state is consistent."""
        return hasattr(error, "rlhf_stopped_cleanly")

    def _exchange(self, work: Callable[[], Item]) -> tuple[list[Item], BaseException | None]:
        """Collective: runs `work`, and returns every rank's result, or the exception that this rank is to raise."""
        result = None
        local_error = None
        problem: Exception | int | None = None  # what the other ranks get: an exception, or a signal's number
        try:
            result = work()
        except interrupts.Cancelled:
            problem = interrupts.received()
        except KeyboardInterrupt:
            problem = int(signal.SIGINT)
        except Exception as error:
            local_error = error
            problem = self._picklable(error)
        outcomes: list[tuple[Any, Any]] = (
            [(result, problem)] if self.world_size == 1 else gather_object([(result, problem)])
        )
        for rank, (_, problem) in enumerate(outcomes):
            if isinstance(problem, Exception):
                return [], mark_printer(local_error or problem, rank == self.rank)
        for _, problem in outcomes:
            if problem is not None:
                return [], mark_printer(interrupts.as_error(cast(int, problem)), self.is_main)
        return [result for result, _ in outcomes], None

    def _picklable(self, error: Exception) -> Exception:
        """The exception that the other ranks get, since an arbitrary one may not survive pickling."""
        for kind in (UsageError, TrainingError):
            if isinstance(error, kind):
                return kind(str(error))
        return TrainingError(f"Process {self.rank} failed with {brief(error)}")

    def on_main(self, work: Callable[[], Item]) -> Item:
        """Collective: rank 0 does the work, and all ranks get its result or its exception."""
        return cast(Item, self.gather(lambda: work() if self.is_main else None)[0])

    def run_from_main(self, lead: Callable[[Callable[..., Any]], Item], work: Callable[..., Any]) -> Item:
        """Collective: rank 0 runs `lead(ask)`, and all ranks get its result or its exception, as from `attempt`.

        Each `ask(*request)` has every rank run `work(*request)`, which may be collective.
        """
        if not self.is_main:
            while (request := self.on_main(lambda: cast(Any, None))) is not None:
                work(*request)
            return cast(Item, self.attempt(lambda: None)[0])  # receives the result of `lead`
        work_errors: list[BaseException] = []  # an exception from `work`, with which the other ranks have already left

        def ask(*request: Any) -> Any:
            if work_errors:
                raise work_errors[0]
            with interrupts.shielded():
                self.on_main(lambda: request)
                try:
                    return work(*request)
                except BaseException as error:
                    work_errors.append(error)
                    raise

        outcome: Future[Item] = Future()
        try:
            outcome.set_result(interrupts.interruptibly(lambda: lead(ask), lambda: False))
        except BaseException as error:
            outcome.set_exception(error)
        if work_errors:
            raise work_errors[0]
        self.on_main(lambda: None)  # ends the other ranks' loop
        return self.attempt(outcome.result)[0]

    def sum_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Collective: replaces each tensor with its sum over the ranks, in a few large all-reduces."""
        if self.world_size == 1:
            return
        bucket: list[Tensor] = []
        for index, tensor in enumerate(tensors, 1):
            bucket.append(tensor)
            sizes = [member.numel() for member in bucket]
            if sum(sizes) >= BUCKET_ELEMENTS or index == len(tensors):
                flat = torch.cat([member.flatten() for member in bucket]).to(self.device)
                torch.distributed.all_reduce(flat)
                for member, total in zip(bucket, flat.split(sizes), strict=True):
                    member.copy_(total.view_as(member))
                bucket = []
