"""What every way to resume offers."""

from collections.abc import Generator

from gateway.apis import Api
from gateway.backends.faults import Fault
from gateway.backends.legs import Asking, Json, Leg, Reply, Result

# As `Asking`, but it may also yield `None`, to wait for the running leg's next event.
Check = Generator[Leg | None, Reply, Result]


class Resume:
    """This one has no way. Its answer can only start again, while its client has had nothing."""

    def __init__(self, why_not: str | None) -> None:
        # Once this is set, it can never go on.
        self.why_not = why_not

    @property
    def kept_tokens(self) -> int:
        """Those from which the next leg would go on."""
        return 0

    def why_not_now(self) -> str | None:
        return self.why_not

    def check_cut(self) -> Check[str | None]:
        """Ends at a point where the running leg can be cut, or with the reason why it cannot."""
        yield from ()
        return self.why_not

    def check_backend(self) -> Asking[Fault | None]:
        """Asks the next leg's backend. It ends with that one's fault, or may set `why_not`."""
        yield from ()
        return None

    def carry_on(self, api: Api, fields: Json) -> tuple[Api, Json] | None:
        """Makes the client's request into one for the rest of the answer, if any is left."""
        return api, fields
