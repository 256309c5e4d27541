"""The services that every stage of a command receives."""

from dataclasses import dataclass, replace
from typing import Self

from zoo_featurestore.runtime.executor import Executor
from zoo_featurestore.runtime.memory import MemoryBudget
from zoo_featurestore.runtime.progress import ProgressReporter


@dataclass(frozen=True)
class Runtime:
    """One command's memory budget, partition executor and progress reporter."""

    memory: MemoryBudget
    executor: Executor
    progress: ProgressReporter

    @classmethod
    def from_limits(
        cls, thread_count: int, budget_bytes: int, overhead_bytes: int = 0, progress: ProgressReporter | None = None
    ) -> Self:
        """Return a runtime on `thread_count` plain threads, with `budget_bytes` for data beside `overhead_bytes`."""
        memory = MemoryBudget(budget_bytes, overhead_bytes)
        executor = Executor(thread_count, lambda: memory.reservation_count)
        return cls(memory, executor, progress or ProgressReporter())

    def limit_memory(self, budget_bytes: int) -> Self:
        """Return this runtime with only `budget_bytes` of its budget. The rest counts as overhead."""
        overhead_bytes = self.memory.overhead_bytes + self.memory.budget_bytes - budget_bytes
        return replace(self, memory=MemoryBudget(budget_bytes, overhead_bytes))
