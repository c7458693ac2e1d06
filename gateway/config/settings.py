"""Every setting, with its default."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gateway.config.batches import BatchSettings
from gateway.config.secrets import HashedKey, Key, RedisUrl
from gateway.config.splits import Splits, check_splits
from gateway.config.tenants import Keys, KeySettings, TenantSettings, in_full
from gateway.config.values import (
    Count,
    CountOrAuto,
    Duration,
    DurationOrOff,
    DurationOrZero,
    File,
    LongestWait,
    LowerName,
    Name,
    Section,
    ShareOrAuto,
    SloTime,
    Texts,
    Url,
    as_written,
    is_loopback,
    listed,
    lower,
    whole,
)
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.types import BUILT_IN_CLASSES, Role, Slo, Tuning

MAX_BACKENDS = 4096
# The tenant of `api_keys`, and of everyone when no key is required.
DEFAULT_TENANT = "default"
DEFAULT_FLEET = "default"

Engine = Literal[
    "auto", "vllm", "sglang", "llama.cpp", "ollama", "tgi", "mlx", "dynamo", "balancer", "openai"
]


def _policy(value: str) -> str:
    name = value.strip().lower().replace("_", "-")
    if name not in POLICIES:
        raise ValueError(f"must be one of {', '.join(POLICIES)}")
    return name


def _origin(value: str) -> str:
    url = urlsplit(value := value.strip().lower().rstrip("/"))
    if value != "*" and (not url.scheme or not url.netloc or url.path or url.query):
        raise ValueError("must be * or an origin, such as https://app.example.com")
    return value


def _host(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty; to listen on every address, write 0.0.0.0")
    return value


class BackendSettings(Section):
    url: Url
    name: Name | None = None
    role: Annotated[Role | None, BeforeValidator(lower)] = None
    engine: Annotated[Engine, BeforeValidator(lower)] = "auto"
    key: Key | None = None
    # The name in its certificate, if that is not its URL's host.
    tls_name: Name | None = None
    chunk_size: Count | None = None
    max_sequences: Count | None = None
    # The tokens of KV that its CPU offload tier holds.
    offload_tokens: Count | None = None
    # The directions in which its connector may move KV.
    transfer: Annotated[
        Literal["both", "export", "import", "none"] | None, BeforeValidator(lower)
    ] = None
    kv_group: Name | None = None
    # Mooncake's bootstrap server, if it is not at this host's port 8998.
    bootstrap: Url | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        url = urlsplit(self.url)
        port = "" if url.port else ":443" if url.scheme == "https" else ":80"
        return self.name or url.netloc + port + url.path.replace("/", "-")


Backends = Annotated[list[BackendSettings], BeforeValidator(listed), Field(max_length=MAX_BACKENDS)]


class Discovery(Section):
    file: File | None = None
    # Each address of each of these names is a backend.
    dns: Backends = []
    interval: Duration = 2.0


class ClassSettings(Section):
    ttft: SloTime | None = None
    ttft_per_1k: DurationOrZero | None = None
    tpot: SloTime | None = None
    longest_wait: LongestWait | None = None
    stall: DurationOrOff | None = None
    queue_timeout: DurationOrOff | None = None
    shed: bool | None = None
    whole_tool_calls: bool | None = None

    def laid_over(self, slo: Slo) -> Slo:
        changes = {key: value for key, value in self if value is not None}
        if self.longest_wait:
            changes["longest_wait"], changes["longest_wait_is_multiple"] = self.longest_wait
        slo = slo.with_times(changes.pop("ttft", None), changes.pop("tpot", None))
        return replace(slo, **changes)


Classes = Annotated[dict[LowerName, ClassSettings], Field(max_length=64)]


class ModelSettings(Section):
    aliases: Texts = []
    classes: Classes = {}
    tokenizer: str | None = None
    cuts: bool = True


class Sliders(Section):
    prefill_share: ShareOrAuto = None
    decode_share: ShareOrAuto = None
    transfer_cap_tokens: CountOrAuto = None

    @model_validator(mode="after")
    def _shares_add_up(self) -> Self:
        prefill, decode = self.prefill_share, self.decode_share
        if prefill is not None and decode is not None and abs(prefill + decode - 1) > 0.02:
            raise ValueError("prefill_share and decode_share must add up to 1")
        return self


class Timeouts(Section):
    connect: Duration = 5.0
    first_token: DurationOrOff = 600.0
    between_tokens: DurationOrOff = 120.0
    probe_interval: Duration = 1.0
    probe: Duration = 3.0
    keep_alive: DurationOrOff = 15.0
    request_head: Duration = 30.0
    request_body: Duration = 60.0
    slow_reader: Duration = 300.0
    client_idle: Duration = 650.0
    shutdown: Duration = 120.0


class Limits(Section):
    body_bytes: Count = 64 * 2**20
    event_bytes: Count = 64 * 2**20
    reader_buffer_bytes: Count = 2**20
    queue: Count = 10_000
    queue_bytes: Count = 512 * 2**20


class Tls(Section):
    cert: File | None = None
    key: File | None = None
    # The authority that must have signed the other side's certificate.
    ca: File | None = None

    @model_validator(mode="after")
    def _key_has_cert(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("key needs cert")
        return self


class Cors(Section):
    origins: Annotated[list[Annotated[str, AfterValidator(_origin)]], BeforeValidator(listed)] = []


class Settings(Section):
    version: Literal[1, "1"] = 1
    host: Annotated[str, AfterValidator(_host)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(whole)] = 8080
    workers: Annotated[int, Field(ge=1, le=64)] = 1
    policy: Annotated[
        str, AfterValidator(_policy), Field(json_schema_extra={"enum": [*POLICIES]})
    ] = "taichi"
    backends: Backends = []
    discovery: Discovery = Discovery()
    warm_up: DurationOrOff = 30.0
    models: Annotated[dict[str, ModelSettings], Field(max_length=1024)] = {}
    splits: Splits = {}
    classes: Classes = {}
    shed: bool = False
    sliders: Sliders = Sliders()
    max_wait: Duration = 30.0
    flow_decodes: bool = True
    tokenizer: Annotated[str, BeforeValidator(lambda v: "none" if v is False else v)] = "auto"
    redis: RedisUrl | None = None
    fleet: Name = DEFAULT_FLEET
    api_keys: Keys = []
    tenants: Annotated[dict[Name, TenantSettings], Field(max_length=1024)] = {}
    backend_key: Key | None = None
    admin_key: HashedKey | None = None
    metrics_key: HashedKey | None = None
    no_auth: bool = False
    tls: Tls = Tls()
    backend_tls: Tls = Tls()
    cors: Cors = Cors()
    request_log: File | None = None
    # Jaeger's address, for the dashboard's links.
    trace_ui: Url | None = None
    batches: BatchSettings = BatchSettings()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    @model_validator(mode="before")
    @classmethod
    def _empty_is_not_open(cls, values: Any) -> Any:
        """Commenting out the last key must not let everyone in."""
        given = as_written(values)
        holders = [name for name in ("api_keys", "tenants") if name in given]
        if holders and all(given[name] in (None, [], {}) for name in holders):
            raise ValueError(
                f"{holders[0]}: is empty; list a key, or remove the setting to let anyone in"
            )
        tls = as_written(given.get("tls"))
        if tls.get("cert") and tls.get("ca", ()) is None:
            raise ValueError(
                "tls.ca: is empty; name a file, or remove it to ask for no certificate"
            )
        return values

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        addresses = [value for backend in self.backends for value in (backend.url, backend.label)]
        if twice := _repeated(addresses):
            raise ValueError(f"backends: {twice} is listed twice")
        aliases = [alias for model in self.models.values() for alias in model.aliases]
        if twice := _repeated([*self.models, *aliases]):
            raise ValueError(f"models: {twice:.200} names two models")
        named = {alias: name for name, model in self.models.items() for alias in model.aliases}
        check_splits(self.splits, self.models, named)
        holders = [self.api_keys, *(tenant.keys for tenant in self.tenants.values())]
        if _repeated([key for keys in holders for key in {in_full(k).hash for k in keys}]):
            raise ValueError("tenants: two tenants have the same key")
        if self.api_keys and DEFAULT_TENANT in self.tenants:
            raise ValueError(f"tenants: {DEFAULT_TENANT} is already the tenant of api_keys")
        classes = self.slo_classes()
        for name, tenant in self.tenants.items():
            if not set(tenant.classes or ()) <= classes.keys():
                raise ValueError(f"tenants.{name}.classes: must be among {', '.join(classes)}")
            if tenant.usual_class not in (allowed := tenant.classes or classes):
                known = ", ".join(allowed)
                raise ValueError(f"tenants.{name}.default_class: must be one of {known}")
        if self.tls.ca and not self.tls.cert:
            raise ValueError("tls: ca needs cert")
        return self

    def slo_classes(self, model: str | None = None) -> dict[str, Slo]:
        """A model's own classes are laid over the common ones, and those over the built-in."""
        classes = {name: replace(slo, shed=self.shed) for name, slo in BUILT_IN_CLASSES.items()}
        own = self.models[model].classes if model in self.models else {}
        for name, given in (*self.classes.items(), *own.items()):
            classes[name] = given.laid_over(classes.get(name, Slo(name, shed=self.shed)))
        return classes

    def tokenizer_for(self, model: str, root: str) -> str | None:
        """`root` is the folder or Hub name that the backend gives."""
        source = (model in self.models and self.models[model].tokenizer) or self.tokenizer
        return {"auto": root, "none": None, "off": None}.get(source.lower(), source)

    @property
    def needs_client_key(self) -> bool:
        return bool(self.api_keys or self.tenants)

    @property
    def is_open_to_anyone(self) -> bool:
        return not (is_loopback(self.host) or self.needs_client_key or self.tls.ca)

    def client_keys(self) -> list[KeySettings]:
        holders = [self.api_keys, *(tenant.keys for tenant in self.tenants.values())]
        return [in_full(key) for keys in holders for key in keys]

    def caches(self) -> dict[str, str]:
        """The name of each tenant's prefix cache."""
        named = {name: tenant.cache or name for name, tenant in self.tenants.items()}
        return named | ({DEFAULT_TENANT: DEFAULT_TENANT} if self.api_keys or not named else {})

    def tuning(self) -> Tuning:
        return Tuning(
            **dict(self.sliders),
            max_wait=self.max_wait,
            flow_decodes=self.flow_decodes,
            warm_up=0.0 if self.warm_up == float("inf") else self.warm_up,
            weights={name: tenant.weight for name, tenant in self.tenants.items()},
        )


def _repeated(values: list[str]) -> str | None:
    return next((value for value, times in Counter(values).items() if times > 1), None)
