"""This has servers load the files that the run publishes, and sees that they are fit for it and not another run's."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rlhf.errors import UsageError
from rlhf.inference.vllm.api import Description, Refusal, Server
from rlhf.inference.vllm.requirements import Requirements
from rlhf.inference.vllm.weight_files import Published, is_in_use


@dataclass
class WeightLoader:
    needs: Requirements
    folder: Path  # the run's
    timeout: float  # of a question that needs no work
    loads: bool  # only the main process does, since two would race. It does not if it sends through NCCL

    @property
    def sends_adapters(self) -> bool:
        return self.needs.lora_rank > 0

    async def vet(self, server: Server) -> Description:
        description = await server.describe(self.timeout)
        self.needs.check(server.name, description)
        whole = await server.whole_weights(self.timeout)
        # Runs that train adapters can share a server, since they leave its weights alone.
        in_the_way = [whole] if self.sends_adapters else [whole, *await server.adapters(self.timeout)]
        if any(found and found.folder != self.folder and is_in_use(found.folder) for found in in_the_way):
            raise UsageError(f"Another run is using the server {server.name}. End that run, or start another server.")
        if self.sends_adapters and whole and whole.version:
            raise UsageError(
                f"An earlier run has replaced the weights of the server {server.name}, so it has another model than "
                "this adapter's base. Restart it."
            )
        return description

    async def holds(self, server: Server, wanted: Published) -> bool:
        """The main process may have given it newer whole weights already."""
        if self.sends_adapters:
            return wanted in await server.adapters(self.timeout)
        return wanted.is_met_by(await server.whole_weights(self.timeout))

    async def load(self, server: Server, wanted: Published, is_still_wanted: Callable[[], bool]) -> bool:
        """Returns whether it has them now."""
        if not self.loads:
            return False
        if (
            not self.sends_adapters
            and (found := await server.whole_weights(self.timeout))
            and found.folder != self.folder
        ):
            await self.vet(server)  # a run that began at the same time has got there first
        try:
            await (server.load_adapter(wanted) if self.sends_adapters else server.load_whole_weights(wanted))
        except Refusal as refusal:
            # Newer weights may have replaced the files, or the server may be going down.
            if refusal.status in (502, 503, 504) or not is_still_wanted() or not await server.is_healthy(self.timeout):
                raise
            raise UsageError(
                f"The server {server.name} cannot load the run's weights: it {refusal}. See that it serves the run's "
                f"model, and that it can read {wanted.folder}, or set vllm.weights_folder to a folder that it can."
            ) from None
        if not await self.holds(server, wanted):
            raise UsageError(
                f"The server {server.name} has missed an update: it accepted version {wanted.version}, but does not "
                "have it. Give each server's own URL, and not that of a load balancer or a gateway."
            )
        await self.unload_adapters(server, kept_from=wanted.serial - self.needs.versions_in_use + 1)
        return True

    async def unload_adapters(self, server: Server, kept_from: int | None) -> None:
        """The run's own from the serial `kept_from` on stay, since requests may still be running on them.

        Those of a run that was killed go too. Only for a folder beside ours can we tell that it has ended.
        """
        for found in await server.adapters(self.timeout) if self.loads and self.sends_adapters else ():
            if found.folder == self.folder:
                is_unused = kept_from is None or found.serial < kept_from
            else:
                is_unused = found.folder.parent == self.folder.parent and not is_in_use(found.folder)
            if is_unused:
                with suppress(Refusal):  # another run has just done so
                    await server.unload_adapter(found)
